"""Says where Triton can run, without importing it."""

import importlib.util
import os

import torch

from audoformer_kernels.selection import Trial, constant_when_compiling, first_working


@constant_when_compiling
def triton_or_reference(op: str, device: torch.device, backend: str, trial: Trial) -> str:
    """Resolves `backend` for an op that has these two back ends, or raises if the one named cannot run."""
    if backend not in ("auto", "reference", "triton"):
        raise ValueError(f"unknown {op} back end {backend!r}; choose from auto, reference, triton")
    if backend == "triton":
        require_triton(device)
    if backend != "auto":
        return backend
    if device.type == "cuda" and _is_installed():
        return first_working(op, device, ("triton", "reference"), trial)
    return "reference"


@constant_when_compiling
def require_triton(device: torch.device) -> None:
    if not _is_installed():
        raise ImportError("the triton back end needs Triton: pip install triton")
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError(f"the triton back end needs a CUDA device, got {device}")


def _is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None
