"""`add_ema_norm` in plain PyTorch, which `torch.compile` can fuse with the ops around it."""

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from audoformer_kernels.transforms import is_plain_eager, is_transformed


def add_ema_norm(
    x: Tensor,
    branch: Tensor,
    acc: Tensor,
    weight: Tensor,
    bias: Tensor,
    decay: float,
    eps: float,
    normed_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    branch = branch.to(x.dtype)
    total = x + branch
    # This comes second so that its gradient arrives first, and autograd can add the other to it in place.
    average = acc.lerp(branch.to(acc.dtype), 1 - decay)
    normed = _layer_norm(total, weight, bias, eps)
    return total, average, normed.to(normed_dtype)


def _layer_norm(rows: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    if is_transformed():
        # The forward-mode rule of PyTorch's `layer_norm` gives wrong second derivatives.
        wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
        centred = wide - wide.mean(-1, keepdim=True)
        return centred * (centred.square().mean(-1, keepdim=True) + eps).rsqrt() * weight + bias

    arguments = (rows, weight.shape, weight.to(rows.dtype), bias.to(rows.dtype), eps)
    if not (rows.is_cpu and is_plain_eager(rows)):
        # The check below would make the host wait for a GPU, and cannot be compiled.
        return layer_norm(*arguments)
    normed, _, inverse_deviations = torch.native_layer_norm(*arguments)
    if (inverse_deviations > 0).all():
        return normed
    # Some row's squares have overflowed.
    return layer_norm(rows.double(), weight.shape, weight.double(), bias.double(), eps)
