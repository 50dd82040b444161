"""What to run on, and how: the device, the precision, the memory budget and whether to compile."""

import os
from pathlib import Path
from typing import Any

import torch

from audoformer.errors import InputError
from audoformer.model.int8 import has_int8_kernels
from audoformer.processes import processes_here
from audoformer.settings import Settings
from audoformer_kernels import ema_norm

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.float32}
"""Of the activations."""

# Compiling ViT-B takes a minute or two and can save only a part of each step. This much work is about five
# minutes at an RTX 3090's published training rate.
_FLOPS_THAT_REPAY_COMPILING = 12e15
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, number = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (name == kind or number.isdecimal()):
        raise InputError(f"--device must be auto, cpu, cuda or cuda:N, not '{name}'.")
    if number and processes_here() > 1:
        raise InputError("Under torchrun, use --device cuda, and CUDA_VISIBLE_DEVICES to choose the cards.")
    index = int(number or os.environ.get("LOCAL_RANK", "0"))
    if index >= (count := torch.cuda.device_count()):
        raise InputError(
            f"--device {name}: PyTorch sees {count or 'no'} CUDA devices here. Try --device cpu."
        )
    return torch.device("cuda", index)


def choose_precision(name: str, device: torch.device) -> str:
    if name == "int8" and not (device.type == "cpu" and has_int8_kernels()):
        raise InputError("--precision int8 runs only with --device cpu, on an x86 processor with AVX2.")
    if device.type == "cpu":
        if name == "fp16":
            raise InputError("--precision fp16 needs a GPU. On a CPU, use bf16 or fp32.")
        # Without the instructions, bf16 is emulated and slower than fp32.
        fastest = "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
    else:
        major, _ = torch.cuda.get_device_capability(device)
        fastest = "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    return fastest if name == "auto" else name


def autocast(device: torch.device, precision: str) -> Any:
    dtype = DTYPES[precision]
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def cache_budget(settings: Settings, device: torch.device) -> int:
    """Bytes that decoded images and cached views may take on the device."""
    if settings.cache_gib is not None:
        return int(settings.cache_gib * 2**30)
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)) // 3
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdecimal():
        memory = min(memory, int(limit))
    return memory // (3 * processes_here())


def should_compile(settings: Settings, device: torch.device, flops: float) -> bool:
    """`flops` is this process's share of the run."""
    if settings.compile is not None:
        return settings.compile
    # The compiler writes Triton, so it is trusted only where a Triton kernel has passed its check.
    return flops >= _FLOPS_THAT_REPAY_COMPILING and ema_norm.resolve_backend(device) == "triton"
