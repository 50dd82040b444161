"""Which back ends exist, where each applies, and what `auto` runs."""

import functools
import importlib
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from .. import cpp
from ..selection import first_working
from ..triton_support import require_triton
from .pair_weights import Labels, PairWeights

Backend = Callable[..., tuple[Tensor, Tensor | None, Tensor | None]]  # See `reference.run`.

_MODULES = {"reference": "reference", "cpu": "cpu_backend", "triton": "triton_backend"}


def resolve_backend(device: torch.device, dtype: torch.dtype = torch.float32) -> str:
    """The name of the back end that `auto` runs on rows of this device and dtype.

    The first call for a GPU checks Triton against the reference on a small case, and waits for the result.
    """
    if dtype == torch.float64:
        return "reference"
    if device.type == "cpu":
        return best_on_cpu()
    if device.type == "cuda":
        return first_working("mmd", device, ("triton", "reference"), _trial)
    return "reference"


def check_backend(name: str, device: torch.device, dtype: torch.dtype) -> None:
    """Raises if the back end of this name cannot run on such rows."""
    if name in ("auto", "reference"):
        return
    if name not in _MODULES:
        raise ValueError(f"unknown MMD back end {name!r}; choose from auto, {', '.join(_MODULES)}")
    if dtype == torch.float64:
        raise TypeError(f"the {name} back end takes fp32, fp16 or bf16 rows, got {dtype}; use 'reference'")
    if name == "cpu" and device.type != "cpu":
        raise ValueError(f"the cpu back end needs rows on the cpu, got {device}")
    if name == "triton":
        require_triton(device)


@functools.cache
def load_backend(name: str) -> Backend:
    return importlib.import_module(f".{_MODULES[name]}", __package__).run


@functools.cache
def best_on_cpu() -> str:
    problem = cpp.problem()
    if problem:
        warnings.warn(f"mmd: using the slower PyTorch path, because {problem}", RuntimeWarning, stacklevel=2)
        return "reference"
    return "cpu"


def _trial(backend: str, device: torch.device, generator: torch.Generator) -> list[Tensor]:
    x = torch.randn(70, 48, generator=generator, dtype=torch.float32, device="cpu").to(device)
    y = torch.randn(45, 48, generator=generator, dtype=torch.float32, device="cpu").to(device) + 0.5
    labels = Labels(*(torch.arange(len(rows), device=device) % 4 - 1 for rows in (x, y)))
    outputs: list[Tensor] = []
    for pairs in (PairWeights(), labels):
        loss, grad_x, grad_y = load_backend(backend)(x, y, pairs, None, None, True, True)
        assert grad_x is not None and grad_y is not None
        outputs += [loss, grad_x, grad_y]
    return outputs
