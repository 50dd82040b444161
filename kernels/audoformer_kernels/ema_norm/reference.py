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


def gradients(
    grad_total: Tensor | None,
    grad_average: Tensor | None,
    grad_normed: Tensor,
    total: Tensor,
    weight: Tensor,
    decay: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """What a fused back end's backward pass gives, in a form that can be differentiated again."""
    rows = total.float()
    centred = rows - rows.mean(-1, keepdim=True)
    scale = (centred.square().mean(-1, keepdim=True) + eps).rsqrt()
    standard = centred * scale
    grad_normed = grad_normed.float()
    grad_standard = grad_normed * weight
    slope = (grad_standard * standard).mean(-1, keepdim=True)
    grad_x = (grad_standard - grad_standard.mean(-1, keepdim=True) - slope * standard) * scale
    if grad_total is not None:
        grad_x = grad_x + grad_total
    if grad_average is None:
        grad_average = torch.zeros_like(grad_x)
    by_row = torch.stack([grad_normed * standard, grad_normed]).reshape(2, -1, len(weight))
    return grad_x, grad_x + (1 - decay) * grad_average, decay * grad_average, by_row.sum(1)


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
