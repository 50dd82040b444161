"""Keep a CPU's activations in memory that the process already has.

Torch caches no CPU memory. glibc maps each large block afresh and hands freed memory back to the system, so
every step faults all its pages in again, which takes a tenth to a fifth of its time.
"""

import ctypes
import math
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_LARGEST_REUSED = 32 << 20  # glibc maps any larger block afresh
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_keeping = False


def in_chunks(batch: Tensor, values_an_image: int) -> tuple[Tensor, ...]:
    """Even parts whose largest activation, of so many fp32 values an image, can reuse freed memory."""
    if batch.device.type != "cpu" or torch.compiler.is_compiling():
        return (batch,)
    most = max((_LARGEST_REUSED - 4096) // (4 * values_an_image), 1)
    return batch.tensor_split(math.ceil(len(batch) / most)) if len(batch) > most else (batch,)


@contextmanager
def keeping_freed_memory(device: torch.device) -> Iterator[None]:
    """Until the outermost use ends, when it goes back to the system."""
    global _keeping
    if _keeping or device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    _keeping = True
    try:
        yield
    finally:
        _keeping = False
        # glibc cannot be told to adjust the two thresholds itself again. These are the highest that it takes.
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_REUSED)
        libc.malloc_trim(0)
