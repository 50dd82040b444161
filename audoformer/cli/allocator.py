"""Tune malloc and the garbage collector. Only the command does this, since it owns its process."""

import atexit
import ctypes
import gc
import os
import platform

# The parameters of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def spare_page_faults() -> None:
    """Make malloc keep freed memory, and torch use huge pages.

    Torch caches no CPU memory and glibc returns large blocks to the system, so every training step would
    fault its tensors' pages in again.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the highest value that glibc accepts
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def collect_garbage_rarely() -> None:
    """Run the collector less often, and not at exit.

    Importing torch and timm makes a million lasting objects, which each full collection would visit.
    """
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
