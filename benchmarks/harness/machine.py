"""The hardware, the software and the other load that a figure was measured with."""

import os
import platform
import re
import time
from importlib.metadata import version
from pathlib import Path

import torch


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = "1 thread" if torch.get_num_threads() == 1 else f"{torch.get_num_threads()} threads"
    return ", ".join([_processor_name(), torch.backends.cpu.get_cpu_capability(), threads])


def software_versions(device: torch.device) -> str:
    torch_version = f"torch {torch.__version__}"
    return f"{torch_version}, Triton {version('triton')}" if device.type == "cuda" else torch_version


class OtherLoad:
    """The processor time that unrelated processes have used since this object was made. Needs Linux."""

    NOTABLE_CORES = 0.15

    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.busy_at_start = _seconds_used_by_others()

    def warning(self) -> str:
        """A note on the load, or an empty string if it left a free core for each of torch's threads."""
        cores = (_seconds_used_by_others() - self.busy_at_start) / (time.perf_counter() - self.start)
        spare_cores = max((os.cpu_count() or 1) - torch.get_num_threads(), 0)
        return (
            f"other processes kept {cores:.1f} cores busy" if cores > spare_cores + self.NOTABLE_CORES else ""
        )


def _seconds_used_by_others() -> float:
    stat = Path("/proc/stat")
    if not stat.exists():
        return 0.0
    user, nice, system = map(int, stat.read_text().split()[1:4])
    own = os.times()
    own_seconds = own.user + own.system + own.children_user + own.children_system
    return (user + nice + system) / os.sysconf("SC_CLK_TCK") - own_seconds


def _processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return match[1] if match else platform.processor() or platform.machine()
