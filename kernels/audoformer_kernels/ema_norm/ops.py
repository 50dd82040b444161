"""Connects the fused kernels of `add_ema_norm` to autograd.

Compiled or traced calls go through two registered ops. Eager calls take a quicker route.
"""

import importlib
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from audoformer_kernels.ema_norm import reference
from audoformer_kernels.transforms import is_plain_eager, is_transformed, refuse_tangents

MAX_WIDTH = 8192  # A Triton program keeps a whole row in registers.
_TRITON_DTYPES = frozenset({torch.float32, torch.float16, torch.bfloat16})
_CPU_DTYPES = frozenset({torch.float32, torch.bfloat16})

_like = partial(torch.empty_like, memory_format=torch.contiguous_format)

_FORWARD = "audoformer::add_ema_norm"
_BACKWARD = "audoformer::add_ema_norm_backward"

torch.library.define(
    _FORWARD,
    "(Tensor x, Tensor branch, Tensor acc, Tensor weight, Tensor bias, float decay, float eps, "
    "ScalarType normed_dtype, str backend) -> (Tensor total, Tensor average, Tensor normed)",
    tags=[torch.Tag.pt2_compliant_tag],
)
torch.library.define(
    _BACKWARD,
    "(Tensor? grad_total, Tensor? grad_average, Tensor grad_normed, Tensor total, Tensor weight, "
    "float decay, float eps, ScalarType branch_dtype, ScalarType acc_dtype, str backend) "
    "-> (Tensor grad_x, Tensor grad_branch, Tensor grad_acc, Tensor grad_weight_and_bias)",
    tags=[torch.Tag.pt2_compliant_tag],
)


def obstacle(backend: str, tensors: tuple[Tensor, ...], normed_dtype: torch.dtype) -> str | None:
    """Why this fused back end cannot serve the call, or None if it can."""
    x, branch, *others = tensors
    dtypes = [*(tensor.dtype for tensor in tensors), normed_dtype]
    if not 0 < x.shape[-1] <= MAX_WIDTH:
        return f"the {backend} back end takes rows of 1 to {MAX_WIDTH} values, got {x.shape[-1]}"
    if backend == "triton" and not _TRITON_DTYPES.issuperset(dtypes):
        return f"the triton back end takes fp32, fp16 or bf16, got {dtypes}"
    if backend == "cpu":
        is_fp32 = all(tensor.dtype == torch.float32 for tensor in (x, *others))
        if not (is_fp32 and _CPU_DTYPES.issuperset([branch.dtype, normed_dtype])):
            return f"the cpu back end takes fp32, and bf16 only as the branch or for autocast, got {dtypes}"
    return None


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
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    return _like(x), _like(acc), _like(x, dtype=normed_dtype)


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
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return (
        _like(total),
        _like(total, dtype=branch_dtype),
        _like(total, dtype=acc_dtype),
        weight.new_empty(2, total.shape[-1], dtype=torch.float32),
    )


def _kernels(backend: str) -> ModuleType:
    return importlib.import_module(f"audoformer_kernels.ema_norm.{backend}_backend")


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    outputs = _empty_outputs(*arguments)
    *kernel_arguments, _normed_dtype, backend = arguments
    _kernels(backend).forward(outputs, *kernel_arguments)
    return outputs


def _backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    gradients = _empty_gradients(*arguments)
    *kernel_arguments, _branch_dtype, _acc_dtype, backend = arguments
    _kernels(backend).backward(gradients, *kernel_arguments)
    return gradients


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, branch, acc, weight, _, decay, eps, _, backend = inputs
    ctx.save_for_backward(output[0], weight)
    ctx.settings = (decay, eps, branch.dtype, acc.dtype, backend)
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, grad_total: Tensor | None, grad_average: Tensor | None, grad_normed: Tensor | None
) -> tuple[Tensor | None, ...]:
    total, weight = ctx.saved_tensors
    if grad_normed is None:
        grad_normed = torch.zeros_like(total)
    arguments = grad_total, grad_average, grad_normed, total, weight
    may_be_differentiated = torch.is_grad_enabled()
    if may_be_differentiated or is_transformed() or _are_batched(grad_total, grad_average, grad_normed):
        gradients = reference.gradients(*arguments, *ctx.settings[:2])
    elif is_plain_eager(total, grad_normed):
        gradients = _backward(*arguments, *ctx.settings)
    else:
        gradients = torch.ops.audoformer.add_ema_norm_backward(*arguments, *ctx.settings)
    grad_x, grad_branch, grad_acc, grad_weight_and_bias = gradients
    return grad_x, grad_branch, grad_acc, *grad_weight_and_bias.unbind(), None, None, None, None


def _are_batched(*gradients: Tensor | None) -> bool:
    """Whether they come from `is_grads_batched`, as in a vectorised Jacobian, and so have no storage."""
    return any(part is not None and torch._C._functorch.is_legacy_batchedtensor(part) for part in gradients)


class _EagerAutograd(torch.autograd.Function):
    """The same forward and backward for eager calls. It skips the dispatcher, which outlasts the kernels."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        outputs = _forward(*arguments)
        _save_for_backward(ctx, arguments, outputs)
        return outputs

    backward = staticmethod(_differentiate)


def fused(
    tensors: tuple[Tensor, ...], decay: float, eps: float, normed_dtype: torch.dtype, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    settings = decay, eps, normed_dtype, backend
    if is_transformed() or not is_plain_eager(*tensors):
        refuse_tangents("add_ema_norm", backend, *tensors)
        return torch.ops.audoformer.add_ema_norm(*tensors, *settings)
    if torch.is_grad_enabled():
        return _EagerAutograd.apply(*tensors, *settings)
    return _forward(*tensors, *settings)


torch.library.impl(_FORWARD, "default", _forward)
torch.library.impl(_BACKWARD, "default", _backward)
torch.library.register_autograd(_FORWARD, _differentiate, setup_context=_save_for_backward)
