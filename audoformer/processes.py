"""This process's place among those that `torchrun` started, and the signals that stop it."""

import os
import signal
import sys

STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def is_writer() -> bool:
    """Whether this is the one process that prints and writes files."""
    # Looked up and not imported, because the command line asks before it needs torch.
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    return os.environ.get("RANK", "0") == "0"


def processes_here() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def processes_in_all() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))
