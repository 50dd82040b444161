"""What to run on, and how: the device, the precision, the memory budget and whether to compile."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from audoformer.errors import InputError
from audoformer.runtime.cards import card_problem
from audoformer.runtime.launch import processes_here, processes_in_all
from audoformer.settings import Settings
from audoformer_kernels import ema_norm

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.float32}
"""The type of the activations under each --precision."""

# Compiling ViT-B takes a minute or two and can save only a part of each step. This much work is about five
# minutes at an RTX 3090's published training rate.
_FLOPS_THAT_REPAY_COMPILING = 12e15
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def choose_device(name: str) -> torch.device:
    """The device for --device. `auto` never takes mps, which is untested."""
    if name == "auto":
        name = "cpu" if card_problem(_local_rank()) or not torch.cuda.is_available() else "cuda"
    kind, _, number = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if name in ("mps", "mps:0"):
        if not torch.backends.mps.is_available():
            raise InputError("--device mps: PyTorch sees no Apple GPU here. Try --device cpu.")
        if processes_in_all() > 1:
            raise InputError("Processes cannot share a run on mps. Leave out torchrun, or use --device cpu.")
        return torch.device("mps", 0)
    if kind != "cuda" or not (name == kind or number.isdecimal()):
        raise InputError(f"--device must be auto, cpu, cuda, cuda:N or mps, not '{name}'.")
    if number and processes_here() > 1:
        raise InputError("Under torchrun, use --device cuda, and CUDA_VISIBLE_DEVICES to choose the cards.")
    index = int(number) if number else _local_rank()
    problem = card_problem(index)
    if problem:
        raise InputError(f"--device {name}: {problem}")
    count = torch.cuda.device_count()
    if index >= count:
        raise InputError(
            f"--device {name}: PyTorch sees {count or 'no'} CUDA devices here. Try --device cpu."
        )
    return torch.device("cuda", index)


def _local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


def device_warnings(name: str, device: torch.device) -> Iterator[str]:
    """What the user should know of the device that `name` led to."""
    if name == "auto" and device.type == "cpu":
        problem = card_problem(_local_rank())
        if problem:
            yield f"Running on the CPU. {problem}"
    if device.type == "mps":
        yield "mps is untested. It takes the plain PyTorch paths."
    if sys.platform == "win32":
        yield "Windows is untested. It takes the plain PyTorch paths where the fast ones are not installed."


def has_int8_kernels() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def choose_precision(name: str, device: torch.device) -> str:
    """The precision for --precision. `auto` takes the fastest that the device has instructions for."""
    if name == "int8" and not (device.type == "cpu" and has_int8_kernels()):
        raise InputError("--precision int8 runs only with --device cpu, on an x86 processor with AVX2.")
    if device.type == "cpu":
        if name == "fp16":
            raise InputError("--precision fp16 needs a GPU. On a CPU, use bf16 or fp32.")
        # Without the instructions, bf16 is emulated and slower than fp32.
        fastest = "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
    elif device.type == "mps":
        fastest = "fp32"
    else:
        generation, _ = torch.cuda.get_device_capability(device)
        if generation >= 8:  # Ampere or newer
            fastest = "bf16"
        elif generation == 7:  # Volta or Turing
            fastest = "fp16"
        else:
            fastest = "fp32"
    return fastest if name == "auto" else name


def autocast(device: torch.device, precision: str) -> Any:
    dtype = DTYPES[precision]
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


@contextmanager
def without_tf32() -> Iterator[None]:
    """Compute float32 in full. By default cuDNN's convolutions use TF32, which keeps only 11 bits."""
    backends: Any = torch.backends  # its switches are made at run time, so mypy does not know them
    cudnn = backends.cudnn
    products = backends.cuda.matmul, backends.mkldnn.matmul
    # PyTorch has two sets of switches. Only the newer can always be read, and only the older sets both alike.
    with ExitStack() as undo:
        for switch in (*products, cudnn.conv, cudnn.rnn):
            undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        if cudnn.conv.fp32_precision == "tf32":
            undo.callback(setattr, cudnn, "allow_tf32", True)
            cudnn.allow_tf32 = False
            cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
        lowered = {switch.fp32_precision for switch in products} & {"tf32", "bf16"}
        if lowered:
            undo.callback(torch.set_float32_matmul_precision, "medium" if "bf16" in lowered else "high")
            torch.set_float32_matmul_precision("highest")
        yield


def cache_budget(settings: Settings, device: torch.device) -> int:
    """Bytes that decoded images and cached views may take on the device."""
    if settings.cache_gib is not None:
        return int(settings.cache_gib * 2**30)
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)) // 3
    if device.type == "mps":
        return torch.mps.recommended_max_memory() // 3
    return host_memory() // (3 * processes_here())


def image_budget(settings: Settings, device: torch.device, views: int | None = None) -> int:
    """The part of the cache budget for decoded images. Until the `views` are known, the settings tell."""
    if views is None:
        views = 0 if settings.train_blocks is None else min(settings.cached_views, settings.epochs)
    # A cached view saves far more time per byte than a decoded image, so views get most of the budget.
    return cache_budget(settings, device) // (4 if views else 1)


def host_memory() -> int:
    """Bytes that this job may use: the machine's, unless a container or SLURM allows fewer."""
    return min([_physical_memory(), *_cgroup_limits(), *_slurm_limits()])


def _cgroup_limits() -> Iterator[int]:
    """The memory limits of the process's control groups and of all above them, in cgroups v1 and v2."""
    lines = _OWN_CGROUPS.read_text(errors="replace").splitlines() if _OWN_CGROUPS.exists() else []
    groups = {Path()}
    for line in lines:
        # A line is "number:controllers:path". Version 2 names no controllers.
        match = re.fullmatch(r"\d+:(?:[^:]*memory[^:]*)?:/*(.*)", line)
        if match:
            groups |= {Path(match[1]), *Path(match[1]).parents}
    for group in groups:
        for file in (group / "memory.max", group / "memory.high", "memory" / group / "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # no such controller, or "max"
                yield int((_CGROUPS / file).read_bytes())


def _slurm_limits() -> Iterator[int]:
    """SLURM's memory limits, which some clusters enforce without a control group."""

    def number(name: str) -> int:
        value = os.environ.get(name, "")
        return int(value) if value.isdecimal() else 0

    per_node = number("SLURM_MEM_PER_NODE")
    for_the_cpus = number("SLURM_MEM_PER_CPU") * number("SLURM_CPUS_ON_NODE")
    for mebibytes in (per_node, for_the_cpus):
        if mebibytes:  # 0 means the whole node
            yield mebibytes * 2**20


def _physical_memory() -> int:
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    import psutil  # required on Windows alone

    return int(psutil.virtual_memory().total)


def should_compile(settings: Settings, device: torch.device, flops: float) -> bool:
    """Whether to use `torch.compile` for a run of which this process's share is so many `flops`."""
    if settings.compile is not None:
        return settings.compile
    # The compiler writes Triton, so it is trusted only where a Triton kernel has passed its check.
    return flops >= _FLOPS_THAT_REPAY_COMPILING and ema_norm.resolve_backend(device) == "triton"
