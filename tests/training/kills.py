"""Runs both stages in a child that is killed at seeded moments, and resumes it until it finishes.

A script, because it forks: that spares every child the imports, and is safe only before torch has threads.
"""

import itertools
import os
import random
import signal
import sys
import traceback
from pathlib import Path

import sklearn.cluster  # noqa: F401
import torch._dynamo

import audoformer
from audoformer.jobs.both_stages import run
from audoformer.runs.background import Background

backbone, source, target, out = sys.argv[1:]
OURS = str(Path(audoformer.__file__).parent)
SETTINGS = {
    "epochs": 2,
    "backbone": backbone,
    "image_size": 32,
    "train_blocks": 2,
    "batch_size": 16,
    "device": "cpu",
}
torch.set_num_threads(1)
Background.start = lambda _, write: write()  # in this thread, so that the moments come in one order


def finishes(folder: str, kill_at: int | None, moments: tuple[str, ...]) -> bool:
    """A moment is a call of a function in one of these files."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        return status == 0
    calls = itertools.count()

    def watch(frame, event, _):
        name = frame.f_code.co_filename
        if name.startswith(OURS) and name.endswith(moments) and next(calls) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    try:
        sys.settrace(watch)
        run(source, target, Path(out) / folder, resume=True, quiet=True, **SETTINGS)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


assert finishes("unbroken", None, ())
draws = random.Random(0)
for folder, moments, most in (
    ("anywhere", ("trainer.py", "probe.py", "optimiser.py"), 60),
    ("saving", ("staging.py",), 40),
):
    kills = 0
    while not finishes(folder, draws.randrange(most + kills * most // 4), moments):
        kills += 1
    print(folder, kills)
