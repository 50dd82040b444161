import json
import os
import subprocess
import sys

from tests.support import assert_same_training, logged, predictions

# All in one start, since importing takes longer than they do. Odd batches make the shards uneven.
JOBS = """
import functools
import sys
import torch
import audoformer

vit, source, target, out = sys.argv[1:]
settings = dict(backbone=vit, image_size=32, source_epochs=1, epochs=2, device="cpu", precision="fp32")
audoformer.run(source, target, out + "/pixels", batch_size=13, **settings)
audoformer.run(source, target, out + "/cached", batch_size=13, train_blocks=1, cache_gib=2e-4, **settings)
audoformer.run(source, target, out + "/mixed", batch_size=13, method="shot++", **settings)
audoformer.run(source, target, out + "/masked", batch_size=13, method="gsfda", **settings)
if torch.distributed.is_initialized():
    # Traces the collectives and the backward pass as Inductor would, in a tenth of the time.
    torch.compile = functools.partial(torch.compile, backend="aot_eager")
    settings |= dict(compile=True, grad_checkpoint=True)
    audoformer.run(source, target, out + "/compiled", batch_size=13, **settings)
"""


def test_two_processes_train_as_one_does(tmp_path, backbone, source_images, confusing_images, monkeypatch):
    (tmp_path / "jobs.py").write_text(JOBS)
    arguments = [str(path) for path in (tmp_path / "jobs.py", backbone, source_images, confusing_images)]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    result = subprocess.run(
        [*torchrun, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", *arguments, tmp_path / "two"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Adapting to") == 5
    monkeypatch.setattr(sys, "argv", [*arguments, str(tmp_path / "one")])
    exec(JOBS)

    assert_same_training(tmp_path / "two/compiled/adapted", tmp_path / "one/pixels/adapted")
    for job in ("mixed", "masked"):
        assert_same_training(tmp_path / "two" / job / "adapted", tmp_path / "one" / job / "adapted")
    for job in ("pixels", "cached"):
        two, one = tmp_path / "two" / job, tmp_path / "one" / job
        assert json.loads((two / "adapted/summary.json").read_text())["processes"] == 2
        assert_same_training(two / "source", one / "source", ("ce", "kd"))
        assert_same_training(two / "adapted", one / "adapted", ("im", "cst", "cmk"))
        assert any(line["cmk"] > 0 for line in logged(two / "adapted"))
        labels = [
            [row["label"] for row in predictions(run / "adapted/predictions.csv")] for run in (two, one)
        ]
        assert labels[0] == labels[1]
