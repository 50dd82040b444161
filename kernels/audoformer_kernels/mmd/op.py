"""Connects the fused back ends to autograd.

A back end computes the loss and its gradients in one pass, so the backward only scales the saved gradients.
Compiled or traced calls go through the registered op `audoformer::mmd`. Eager calls take a quicker route.
"""

from typing import Any

import torch
from torch import Tensor

from ..transforms import is_plain_eager
from .backends import best_on_cpu, load_backend, resolve_backend
from .pair_weights import Labels, PairWeights, pair_weights

# `torch.library.custom_op` would cost more per call, and import the compiler on the first.
_library = torch.library.Library("audoformer", "FRAGMENT")
_library.define(
    "mmd(Tensor x, Tensor y, Tensor? x_labels, Tensor? y_labels, Tensor? bandwidths, Tensor? weights, "
    "bool unbiased, bool need_grad, str backend) -> (Tensor, Tensor, Tensor)"
)


def _run(
    x: Tensor,
    y: Tensor,
    x_labels: Tensor | None,
    y_labels: Tensor | None,
    bandwidths: Tensor | None,
    weights: Tensor | None,
    unbiased: bool,
    need_grads: tuple[bool, bool],
    backend: str,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    # Resolved here, inside the op, so that `torch.compile` never traces the loading of a library.
    if backend == "auto":
        backend = best_on_cpu() if x.is_cpu else resolve_backend(x.device, x.dtype)
    pairs: PairWeights | Labels
    if x_labels is not None and y_labels is not None and x_labels.ndim == y_labels.ndim == 1:
        pairs = Labels(x_labels, y_labels)
    else:
        pairs = pair_weights(x, y, x_labels, y_labels, unbiased, torch.float32)
    return load_backend(backend)(x, y, pairs, bandwidths, weights, *need_grads)


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    x, y, x_labels, y_labels, bandwidths, weights, unbiased, need_grad, backend = arguments
    need_grads = (need_grad, need_grad)
    loss, grad_x, grad_y = _run(x, y, x_labels, y_labels, bandwidths, weights, unbiased, need_grads, backend)
    if grad_x is None or grad_y is None:
        return loss, loss.new_empty(0), loss.new_empty(0)  # A registered op cannot return None.
    return loss, grad_x, grad_y


def _fake(x: Tensor, y: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    *_, need_grad, _backend = arguments
    return (
        x.new_empty((), dtype=torch.float32),
        x.new_empty(x.shape if need_grad else (0,), dtype=torch.float32),
        y.new_empty(y.shape if need_grad else (0,), dtype=torch.float32),
    )


def _save_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor | None, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:])


def _scaled_gradients(
    ctx: Any,
    upstream: Tensor | None,
    through_grad_x: Tensor | None,
    through_grad_y: Tensor | None,
    in_place: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """The saved gradients times `upstream`. The `through_` arguments are set only in a second derivative."""
    if through_grad_x is not None or through_grad_y is not None:
        raise RuntimeError("the fused MMD has no second derivative; pass backend='reference'")
    if upstream is None:
        return None, None
    # Autograd casts to the inputs' dtype after this, so a loss scale lifts fp16 gradients before they round.
    grad_x, grad_y = ctx.saved_tensors
    need_grad_x, need_grad_y = ctx.needs_input_grad[:2]
    if in_place and need_grad_x and need_grad_y:
        torch._foreach_mul_((grad_x, grad_y), upstream)  # one launch
        return grad_x, grad_y
    scale = Tensor.mul_ if in_place else Tensor.mul
    grad_x = scale(grad_x, upstream) if need_grad_x else None
    grad_y = scale(grad_y, upstream) if need_grad_y else None
    return grad_x, grad_y


def _backward(ctx: Any, upstream: Any, through_x: Any, through_y: Any) -> tuple[Tensor | None, ...]:
    grad_x, grad_y = _scaled_gradients(ctx, upstream, through_x, through_y, in_place=False)
    return grad_x, grad_y, None, None, None, None, None, None, None


_library.impl("mmd", _forward, "CompositeExplicitAutograd")
torch.library.register_fake("audoformer::mmd", _fake, lib=_library)
torch.library.register_autograd("audoformer::mmd", _backward, setup_context=_save_gradients, lib=_library)

_op = torch.ops.audoformer.mmd.default


class _EagerAutograd(torch.autograd.Function):
    """The same forward and backward for eager calls. It skips the dispatcher, which is slow for a batch."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, others: tuple[Any, ...]) -> tuple[Tensor | None, ...]:
        output = _run(x, y, *others)
        _save_gradients(ctx, (), output)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Any, through_x: Any, through_y: Any) -> tuple[Tensor | None, ...]:
        # On the graph's last use the stored gradients can be scaled where they lie, with no second copy.
        needed_again = (
            torch.compiler.is_compiling()
            or torch.is_grad_enabled()
            or torch._C._autograd._get_current_graph_task_keep_graph()
        )
        grad_x, grad_y = _scaled_gradients(ctx, upstream, through_x, through_y, in_place=not needed_again)
        return grad_x, grad_y, None


def fused_loss(
    x: Tensor,
    y: Tensor,
    x_labels: Tensor | None,
    y_labels: Tensor | None,
    bandwidths: Tensor | None,
    weights: Tensor | None,
    unbiased: bool,
    backend: str,
    transformed: bool,
) -> Tensor:
    """The loss by a fused back end. `transformed` is the result of `is_transformed()`."""
    recording = torch.is_grad_enabled()
    need_grads = recording and x.requires_grad, recording and y.requires_grad
    need_grad = need_grads[0] or need_grads[1]
    if transformed or not is_plain_eager(x, y):
        # Under vmap, `requires_grad` is False on a slice even if the whole batch needs a gradient.
        need_grad = need_grad or (transformed and recording)
        return _op(x, y, x_labels, y_labels, bandwidths, weights, unbiased, need_grad, backend)[0]
    others = x_labels, y_labels, bandwidths, weights, unbiased, need_grads, backend
    if need_grad:
        return _EagerAutograd.apply(x, y, others)[0]
    return _run(x, y, *others)[0]
