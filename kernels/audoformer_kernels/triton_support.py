"""Where Triton can run, and what its launches share, without importing it."""

import functools
import importlib.util
import os
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

from audoformer_kernels import cpp
from audoformer_kernels.selection import Trial, constant_when_compiling, first_working


@constant_when_compiling
def fused_or_reference(op: str, device: torch.device, backend: str, trial: Trial) -> str:
    """Resolves `backend` for an op with a C++ and a Triton kernel, or raises if the one named cannot run."""
    if backend not in ("auto", "reference", "cpu", "triton"):
        raise ValueError(f"unknown {op} back end {backend!r}; choose from auto, reference, cpu, triton")
    if backend == "triton":
        require_triton(device)
    if backend == "cpu":
        cpp.require(device)
    if backend != "auto":
        return backend
    if cpp.runs_on(device):
        return "cpu"
    if device.type == "cuda" and has_triton():
        return first_working(op, device, ("triton", "reference"), trial)
    return "reference"


@constant_when_compiling
def require_triton(device: torch.device) -> None:
    if not has_triton():
        raise ImportError("the triton back end needs Triton: pip install triton")
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError(f"the triton back end needs a CUDA device, got {device}")


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


class Card(NamedTuple):
    generation: int
    """The major compute capability."""
    processors: int
    """The number of streaming multiprocessors."""

    @property
    def has_tensor_cores(self) -> bool:
        """Whether it has tensor cores that Triton can use, as Ampere and later cards do."""
        return self.generation >= 8


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":  # Triton's interpreter runs on CPU tensors.
        return Card(8, 8)
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.major, properties.multi_processor_count)


def launching_on(device: torch.device) -> AbstractContextManager[object]:
    """Makes `device` the current one, which is where Triton launches."""
    is_current = device.index is None or device.index == torch.cuda.current_device()
    return nullcontext() if is_current else torch.cuda.device(device)


def wants_fp32() -> bool:
    """Whether matrix products must be more accurate than TF32."""
    return bool(torch.backends.cuda.matmul.fp32_precision != "tf32")


# Triton's own `cdiv` and `next_power_of_2` take microseconds on the host.
def blocks_of(count: int, block: int) -> int:
    return -(-count // block)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
