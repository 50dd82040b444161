import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.support import assert_same_training, logged, predictions

# All in one start, since importing takes longer than they do. Odd batches make the shards uneven.
JOBS = """
import functools
import sys
import torch
import audoformer
from tests.training import shared_work

vit, source, target, model, out = sys.argv[1:]
settings = dict(backbone=vit, image_size=32, source_epochs=1, epochs=2, device="cpu", precision="fp32")
# Each from one starting point: the two source models differ a little, and adapting would magnify that.
first, second = settings | dict(epochs=None), settings | dict(source_epochs=None, backbone=None)
audoformer.train_source(source, out + "/found rate/source", batch_size=13, **first)
audoformer.adapt(model, target, out + "/found rate/adapted", batch_size=13, **second)
settings["lr"] = 0.01
papers, cached = dict(adm=True, beta=0.1), dict(train_blocks=1, cache_gib=2e-4)
audoformer.run(source, target, out + "/pixels", batch_size=13, **papers, **settings)
audoformer.run(source, target, out + "/cached", batch_size=13, **cached, **papers, **settings)
audoformer.run(source, target, out + "/mixed", batch_size=13, method="shot++", **settings)
audoformer.run(source, target, out + "/masked", batch_size=13, method="gsfda", **settings)
shared_work.run(out + "/pixels/source", vit, target, out)
if torch.distributed.is_initialized():
    # Traces the collectives and the backward pass as Inductor would, in a tenth of the time.
    torch.compile = functools.partial(torch.compile, backend="aot_eager")
    settings |= dict(compile=True, grad_checkpoint=True)
    audoformer.run(source, target, out + "/compiled", batch_size=13, **papers, **settings)
"""

ENDING = """
import atexit, os, sys, weakref
import torch
from audoformer.runtime.processes import Processes, host_group

atexit.register(lambda: print("alive" if group() else "ended", flush=True))  # the last to run
if "init" in sys.argv:
    torch.distributed.init_process_group("gloo")
Processes.join(torch.device("cpu")).barrier()
group = weakref.ref(host_group())
if os.environ["RANK"] == "1":
    torch.distributed.destroy_process_group()
"""


def in_two_processes(*arguments):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [*torchrun, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", *arguments],
        env=os.environ
        | {
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path]),
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        },
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize("callers_part", ["none", "init"])
def test_the_host_group_ends_before_python_does(tmp_path, callers_part):
    """Else a thread of gloo's can abort a finished job. Only one process destroys the groups itself."""
    (tmp_path / "ending.py").write_text(ENDING)
    result = in_two_processes(tmp_path / "ending.py", callers_part)
    assert result.stdout.count("ended") == 2 and "atexit" not in result.stderr, result


@pytest.fixture(scope="module")
def jobs(tmp_path_factory, backbone, source_images, confusing_images, source_model):
    """The folders `one` and `two`, by the number of processes."""
    tmp_path = tmp_path_factory.mktemp("jobs")
    (tmp_path / "jobs.py").write_text(JOBS)
    arguments = [
        str(path) for path in (tmp_path / "jobs.py", backbone, source_images, confusing_images, source_model)
    ]
    result = in_two_processes(*arguments, tmp_path / "two")
    assert result.stderr.count("Adapting to") == 6
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [*arguments, str(tmp_path / "one")])
        exec(JOBS)
    return tmp_path


def test_two_processes_train_as_one_does(jobs):
    assert_same_training(jobs / "two/compiled/adapted", jobs / "one/pixels/adapted")
    for job in ("mixed", "masked"):
        assert_same_training(jobs / "two" / job / "adapted", jobs / "one" / job / "adapted")
    for job in ("pixels", "cached"):
        two, one = jobs / "two" / job, jobs / "one" / job
        assert json.loads((two / "adapted/summary.json").read_text())["processes"] == 2
        assert_same_training(two / "source", one / "source", ("ce", "kd"))
        assert_same_training(two / "adapted", one / "adapted", ("im", "cst", "cmk"))
        assert any(line["cmk"] > 0 for line in logged(two / "adapted"))
        labels = [
            [row["label"] for row in predictions(run / "adapted/predictions.csv")] for run in (two, one)
        ]
        assert labels[0] == labels[1]


@pytest.mark.parametrize("stage", ["source", "adapted"])
def test_two_processes_find_the_rate_that_one_does(jobs, stage):
    """Adam's first step is the gradient's sign, so single weights differ where a gradient is near 0."""
    two, one = (
        [line[key] for line in logged(jobs / count / "found rate" / stage) for key in ("backbone_lr", "loss")]
        for count in ("two", "one")
    )
    assert one[0] > 0 and two == pytest.approx(one, rel=1e-3)


@pytest.mark.parametrize(
    ("job", "read", "resized", "encoded"),
    [
        ("guided", 1, 2, 2),  # once for the model and once for the guide
        ("guided again", 1, 0, 0),
        ("labelled", 42 / 37, 1, 1),  # the five labelled files are also read for their digests
        ("dataset", 0, 1, 1),
        ("other orders", 2, 2, 2),
        ("predict", 1, 1, 1),
    ],
)
def test_two_processes_share_the_work_and_predict_as_one_does(jobs, job, read, resized, encoded):
    """The numbers are times for each of the 37 images."""
    first, second = (
        Counter(json.loads((jobs / f"two/work {rank}.json").read_text())[job]) for rank in (0, 1)
    )
    assert first["read"] + second["read"] == round(37 * read)
    for work, times in (("read", read), ("resized", resized), ("encoded", encoded)):
        assert all(int(18 * times) <= done[work] <= 20 * times for done in (first, second)), work
    file = "predicted.csv" if job == "predict" else f"{job}/predictions.csv"
    two, one = (predictions(jobs / size / file) for size in ("two", "one"))
    assert [(row["path"], row["label"]) for row in two] == [(row["path"], row["label"]) for row in one]
    confidences = [[float(row["confidence"]) for row in rows] for rows in (two, one)]
    assert confidences[0] == pytest.approx(confidences[1], abs=2e-3)


def test_a_datasets_labels_reach_the_process_that_scores(jobs):
    assert json.loads((jobs / "two/dataset/summary.json").read_text())["scored_images"] == 37


def test_two_processes_go_on_after_a_late_failure_of_the_compiler(jobs):
    assert json.loads((jobs / "two/fallen back/summary.json").read_text())["backends"]["compile"] is False
    assert_same_training(jobs / "two/fallen back", jobs / "one/fallen back")
