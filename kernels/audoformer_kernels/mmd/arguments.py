"""Checks on the public functions' arguments. None makes the host wait for a GPU."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..transforms import require_non_negative
from .reference import DEFAULT_KERNELS

Numbers = float | Tensor | Sequence[float | Tensor]

_ROW_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def check_rows(x: Tensor, y: Tensor) -> None:
    if not (isinstance(x, Tensor) and isinstance(y, Tensor)):
        raise TypeError(f"x and y must be tensors, got {type(x).__name__} and {type(y).__name__}")
    if x.ndim != 2 or y.ndim != 2:
        raise ValueError(f"x and y must be (rows, width), got shapes {tuple(x.shape)} and {tuple(y.shape)}")
    if x.shape[1] != y.shape[1] or x.shape[1] == 0:
        raise ValueError(f"x and y must have one positive width, got {x.shape[1]} and {y.shape[1]}")
    if x.device != y.device:
        raise ValueError(f"x and y must be on one device, got {x.device} and {y.device}")
    if x.dtype not in _ROW_DTYPES or y.dtype not in _ROW_DTYPES:
        raise TypeError(f"x and y must be fp16, bf16, fp32 or fp64, got {x.dtype} and {y.dtype}")


def check_labels(side: str, rows: Tensor, labels: Tensor) -> None:
    if not isinstance(labels, Tensor):
        raise TypeError(f"{side}_labels must be a tensor, got {type(labels).__name__}")
    hard = labels.ndim == 1 and not (labels.is_floating_point() or labels.is_complex())
    soft = labels.ndim == 2 and labels.is_floating_point() and labels.shape[1] > 0
    if not (hard or soft):
        raise ValueError(
            f"{side}_labels must be integers of shape (rows,) or float weights of shape (rows, classes), "
            f"got {labels.dtype} of shape {tuple(labels.shape)}"
        )
    if labels.shape[0] != rows.shape[0]:
        raise ValueError(f"{side} has {rows.shape[0]} rows but {side}_labels has {labels.shape[0]}")
    if labels.device != rows.device:
        raise ValueError(f"{side} is on {rows.device} but {side}_labels is on {labels.device}")


def kernel_vectors(
    bandwidths: Numbers | None, weights: Numbers | None, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor | None, Tensor | None]:
    """The bandwidths and weights as detached vectors on `device`. None stays None."""
    bandwidth_vector = weight_vector = None
    if bandwidths is not None:
        bandwidth_vector = _vector("bandwidths", bandwidths, device, dtype, zero_allowed=False)
    if weights is not None:
        weight_vector = _vector("weights", weights, device, dtype, zero_allowed=True)
        kernels = DEFAULT_KERNELS if bandwidth_vector is None else bandwidth_vector.shape[0]
        if weight_vector.shape[0] != kernels:
            raise ValueError(f"there are {kernels} bandwidths but {weight_vector.shape[0]} weights")
    return bandwidth_vector, weight_vector


def _vector(
    name: str, values: Numbers, device: torch.device, dtype: torch.dtype, zero_allowed: bool
) -> Tensor:
    if isinstance(values, Tensor):
        vector = _from_tensor(name, values, device, dtype)
        holds_tensors = True
    else:
        items = list(values) if hasattr(values, "__iter__") else [values]
        parts = []
        for item in items:
            if isinstance(item, Tensor):
                parts.append(_from_tensor(name, item, device, dtype))
            else:
                _check_number(name, item, zero_allowed)
                # A fill passes its number as a launch argument; a copy from the host would wait for the GPU.
                parts.append(torch.full((1,), item, device=device, dtype=dtype))
        vector = torch.cat(parts) if parts else torch.empty(0)
        holds_tensors = any(isinstance(item, Tensor) for item in items)
    if vector.shape[0] == 0:
        raise ValueError(f"{name} is empty")
    if holds_tensors:  # The plain numbers have been checked already.
        require_non_negative(vector, f"{name} must not be negative")
    return vector.contiguous()


def _check_number(name: str, number: float, zero_allowed: bool) -> None:
    if not (0 < number < math.inf or (zero_allowed and number == 0)):
        bound = "at least 0" if zero_allowed else "above 0"
        raise ValueError(f"{name} must be finite and {bound}, got {number}")


def _from_tensor(name: str, values: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    if values.ndim > 1:
        raise ValueError(f"{name} must be a number or a vector, got shape {tuple(values.shape)}")
    if values.device != device:
        raise ValueError(f"the rows are on {device} but {name} is on {values.device}")
    return values.detach().to(dtype).reshape(-1)
