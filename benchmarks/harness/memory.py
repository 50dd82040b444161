"""The most memory that a call holds at once, beyond what was held before it."""

import ctypes
import gc
import re
from pathlib import Path

import torch

from .timing import Call

MIB = 2**20


def can_measure_memory(device: torch.device) -> bool:
    return device.type == "cuda" or Path("/proc/self/clear_refs").exists()


def peak_mib(call: Call, device: torch.device) -> float:
    """The peak memory of `call`, in MiB.

    On a GPU it counts torch's allocations. On a CPU it counts resident memory, which includes C++ buffers.
    """
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return (torch.cuda.max_memory_allocated(device) - before) / MIB

    # Freed pages that glibc still holds would be reused without showing as growth.
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = _status_bytes("VmRSS")
    call()
    return (_status_bytes("VmHWM") - before) / MIB


def _status_bytes(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024
