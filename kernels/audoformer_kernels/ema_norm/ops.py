"""Registers the Triton forward and backward of `add_ema_norm` as torch ops."""

from typing import Any

import torch
from torch import Tensor

MAX_WIDTH = 8192  # A program keeps a whole row in registers.
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

_FORWARD = "audoformer::add_ema_norm"
_BACKWARD = "audoformer::add_ema_norm_backward"

torch.library.define(
    _FORWARD,
    "(Tensor x, Tensor branch, Tensor acc, Tensor weight, Tensor bias, float decay, float eps, "
    "ScalarType normed_dtype) -> (Tensor total, Tensor average, Tensor normed)",
    tags=[torch.Tag.pt2_compliant_tag],
)
torch.library.define(
    _BACKWARD,
    "(Tensor? grad_total, Tensor? grad_average, Tensor grad_normed, Tensor total, Tensor weight, "
    "float decay, float eps, ScalarType branch_dtype, ScalarType acc_dtype) "
    "-> (Tensor grad_x, Tensor grad_branch, Tensor grad_acc, Tensor grad_weight_and_bias)",
    tags=[torch.Tag.pt2_compliant_tag],
)


def supports(x: Tensor, *others: Tensor) -> bool:
    return 0 < x.shape[-1] <= MAX_WIDTH and all(tensor.dtype in _DTYPES for tensor in (x, *others))


@torch.library.register_fake(_FORWARD)
def _empty_outputs(
    x: Tensor,
    branch: Tensor,
    acc: Tensor,
    weight: Tensor,
    bias: Tensor,
    decay: float,
    eps: float,
    normed_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    return x.new_empty(x.shape), acc.new_empty(x.shape), x.new_empty(x.shape, dtype=normed_dtype)


@torch.library.register_fake(_BACKWARD)
def _empty_gradients(
    grad_total: Tensor | None,
    grad_average: Tensor | None,
    grad_normed: Tensor,
    total: Tensor,
    weight: Tensor,
    decay: float,
    eps: float,
    branch_dtype: torch.dtype,
    acc_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return (
        total.new_empty(total.shape),
        total.new_empty(total.shape, dtype=branch_dtype),
        total.new_empty(total.shape, dtype=acc_dtype),
        weight.new_empty(2, total.shape[-1], dtype=torch.float32),
    )


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    from audoformer_kernels.ema_norm import triton_backend

    outputs = _empty_outputs(*arguments)
    triton_backend.forward(outputs, *arguments[:-1])
    return outputs


def _backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    from audoformer_kernels.ema_norm import triton_backend

    gradients = _empty_gradients(*arguments)
    triton_backend.backward(gradients, *arguments[:-2])
    return gradients


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, branch, acc, weight, _, decay, eps, _ = inputs
    ctx.save_for_backward(output[0], weight)
    ctx.settings = (decay, eps, branch.dtype, acc.dtype)
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, grad_total: Tensor | None, grad_average: Tensor | None, grad_normed: Tensor | None
) -> tuple[Tensor | None, ...]:
    total, weight = ctx.saved_tensors
    if grad_normed is None:
        grad_normed = torch.zeros_like(total)
    grad_x, grad_branch, grad_acc, grad_weight_and_bias = torch.ops.audoformer.add_ema_norm_backward(
        grad_total, grad_average, grad_normed, total, weight, *ctx.settings
    )
    return grad_x, grad_branch, grad_acc, *grad_weight_and_bias, None, None, None


def _refuse_second_derivative(ctx: Any, *gradients: Tensor) -> None:
    raise RuntimeError("add_ema_norm: the triton back end has no second derivative; pass backend='reference'")


torch.library.impl(_FORWARD, "default", _forward)
torch.library.impl(_BACKWARD, "default", _backward)
torch.library.register_autograd(_FORWARD, _differentiate, setup_context=_save_for_backward)
torch.library.register_autograd(_BACKWARD, _refuse_second_derivative)
