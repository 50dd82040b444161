"""Jobs for two processes, which note how much of the work each of them did."""

import json
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import torch
from torchvision.datasets import ImageFolder

import audoformer
from audoformer.cli import main
from audoformer.data import single_image
from audoformer.data.preprocessing import Preprocessing
from audoformer.models.embedding import embed
from audoformer.runtime import hardware
from tests.runtime.test_compiling import failing_capture
from tests.support import QUICK


@contextmanager
def counting():
    done = []

    def noting(name, function, count=lambda *_: 1):
        return lambda *given: done.extend([name] * count(*given)) or function(*given)

    def picture_count(how, image):
        return int(image.size == (48, 40))  # not a probe

    with ExitStack() as stack:
        for owner, name, word, *count in (
            (single_image, "content_of", "read"),
            (Preprocessing, "resized", "resized", picture_count),
            (embed, "model_inputs", "encoded", lambda squares, rows, *_: len(rows)),
        ):
            stack.enter_context(mock.patch.object(owner, name, noting(word, getattr(owner, name), *count)))
        yield done


def run(model, guide, target, out):
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    paths, work = sorted(Path(target).rglob("*.jpg")), {}
    one_pass = QUICK | {"epochs": 0, "batch_size": 8, "cache_dir": "off"}
    # As on two machines, the processes have no cache folder in common.
    guided = one_pass | {"guide": guide, "cache_dir": f"{out}/cache {rank}"}
    (labels := Path(out, f"labels {rank}.txt")).write_text(
        "".join(f"{p} {p.parent.name}\n" for p in paths[::9])
    )
    for name, data, settings in (
        ("guided", target, guided),
        ("guided again", target, guided),
        ("labelled", target, one_pass | {"labels": labels}),
        ("dataset", ImageFolder(target), one_pass),
        ("other orders", paths[:: -1 if rank else 1], one_pass),
    ):
        with counting() as work[name]:
            audoformer.adapt(model, data, f"{out}/{name}", **settings)
    with counting() as work["predict"], suppress(SystemExit):
        main(
            [
                "predict",
                "--model",
                model,
                "--data",
                target,
                "--out",
                f"{out}/predicted.csv",
                "--device",
                "cpu",
            ]
        )
    if rank == 0:
        audoformer.predict(model, target, **QUICK)  # must wait for no other process
    with (
        mock.patch.object(torch, "compile", failing_capture("backward")),
        mock.patch.object(hardware, "should_compile", return_value=True),
    ):
        audoformer.adapt(model, target, f"{out}/fallen back", **QUICK | {"epochs": 1, "preset": "paper"})
    Path(out, f"work {rank}.json").write_text(
        json.dumps({name: Counter(done) for name, done in work.items()})
    )
