"""This process's place among those that `torchrun` started, and the signals that stop it."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM)
IN_EVERY_PROCESS = ContextVar("IN_EVERY_PROCESS", default=False)


@contextmanager
def in_every_process() -> Iterator[None]:
    """Declares that every process makes the calls inside this block, so that they may share the work."""
    token = IN_EVERY_PROCESS.set(True)
    try:
        yield
    finally:
        IN_EVERY_PROCESS.reset(token)


def has_process_group() -> bool:
    # The module is looked up and not imported, because the command line asks before it needs torch.
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_initialized())


def is_writer() -> bool:
    """Whether this is the one process that prints and writes files."""
    if has_process_group():
        return bool(sys.modules["torch.distributed"].get_rank() == 0)
    return processes_in_all() == 1 or os.environ["RANK"] == "0"


def processes_here() -> int:
    """How many processes were started on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def usable_cores() -> int:
    """This process's share of the cores. Only Linux says which cores a process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores // processes_here(), 1)


def processes_in_all() -> int:
    """How many processes were started to work together.

    A scheduler may set `RANK` or `WORLD_SIZE` for ends of its own. They count only if the environment holds
    all that a process needs to find the others.
    """
    if all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return int(os.environ["WORLD_SIZE"])
    return 1
