"""The `cpu` back end: a binding of `csrc/ema_norm.cpp`."""

import math

import torch
from torch import Tensor

from audoformer_kernels import cpp

# The rows that share a partial sum of the weight's gradient. The threads play no part, so results repeat.
_ROWS_IN_A_PART = 64


def forward(
    outputs: tuple[Tensor, Tensor, Tensor],
    x: Tensor,
    branch: Tensor,
    acc: Tensor,
    weight: Tensor,
    bias: Tensor,
    decay: float,
    eps: float,
) -> None:
    inputs = [tensor.contiguous() for tensor in (x, branch, acc, weight, bias)]
    cpp.call(
        "audoformer_ema_norm", *map(cpp.address, [*inputs, *outputs]), *_shape(branch, outputs[2], decay, eps)
    )


def backward(
    gradients: tuple[Tensor, Tensor, Tensor, Tensor],
    grad_total: Tensor | None,
    grad_average: Tensor | None,
    grad_normed: Tensor,
    total: Tensor,
    weight: Tensor,
    decay: float,
    eps: float,
) -> None:
    width = total.shape[-1]
    parts = math.ceil(total.numel() / width / _ROWS_IN_A_PART)
    partial_sums = total.new_zeros(parts, 2, width)
    inputs = [
        torch.zeros_like(total) if tensor is None else tensor.contiguous()
        for tensor in (grad_total, grad_average, grad_normed, total, weight)
    ]
    addresses = map(cpp.address, [*inputs, *gradients[:3], partial_sums])
    cpp.call(
        "audoformer_ema_norm_backward", *addresses, parts, *_shape(gradients[1], grad_normed, decay, eps)
    )
    torch.sum(partial_sums, dim=0, out=gradients[3])


def _shape(branch: Tensor, normed: Tensor, decay: float, eps: float) -> tuple[float, ...]:
    """The first fields of `EmaNormShape` in csrc/ema_norm.h."""
    width = branch.shape[-1]
    are_bf16 = branch.dtype == torch.bfloat16, normed.dtype == torch.bfloat16
    return branch.numel() // width, width, decay, eps, *are_bf16
