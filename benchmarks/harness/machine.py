"""Names for the hardware and software that a figure was measured on."""

import platform
import re
from importlib.metadata import version
from pathlib import Path

import torch


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    parts = [_processor_name(), torch.backends.cpu.get_cpu_capability(), f"{torch.get_num_threads()} threads"]
    return ", ".join(parts)


def software_versions(device: torch.device) -> str:
    torch_version = f"torch {torch.__version__}"
    return f"{torch_version}, Triton {version('triton')}" if device.type == "cuda" else torch_version


def _processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return match[1] if match else platform.processor() or platform.machine()
