"""The registered torch op behind the fused back ends."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .backends import load_backend, resolve_backend
from .pair_weights import pair_weights

# `torch.library.custom_op` would cost more per call, and import the compiler on the first.
_library = torch.library.Library("audoformer", "FRAGMENT")
_library.define(
    "mmd(Tensor x, Tensor y, Tensor? x_labels, Tensor? y_labels, Tensor? bandwidths, Tensor? weights, "
    "bool unbiased, bool need_grad, str backend) -> (Tensor, Tensor, Tensor)"
)


def _forward(
    x: Tensor,
    y: Tensor,
    x_labels: Tensor | None,
    y_labels: Tensor | None,
    bandwidths: Tensor | None,
    weights: Tensor | None,
    unbiased: bool,
    need_grad: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    # Resolved here, inside the op, so that `torch.compile` never traces the loading of a library.
    if backend == "auto":
        backend = resolve_backend(x.device, x.dtype)
    pairs = pair_weights(x, y, x_labels, y_labels, unbiased, torch.float32)
    loss, grad_x, grad_y = load_backend(backend)(x, y, pairs, bandwidths, weights, need_grad)
    return loss if unbiased else loss.clamp_min_(0), grad_x, grad_y


def _fake(
    x: Tensor,
    y: Tensor,
    x_labels: Tensor | None,
    y_labels: Tensor | None,
    bandwidths: Tensor | None,
    weights: Tensor | None,
    unbiased: bool,
    need_grad: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        x.new_empty((), dtype=torch.float32),
        x.new_empty(x.shape if need_grad else (0,), dtype=torch.float32),
        y.new_empty(y.shape if need_grad else (0,), dtype=torch.float32),
    )


def _save_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:])


def _backward(
    ctx: Any,
    upstream: Tensor | None,
    through_grad_x: Tensor | None,
    through_grad_y: Tensor | None,
    scale: Callable[[Tensor, Tensor], Tensor] = torch.mul,
) -> tuple[Tensor | None, ...]:
    if through_grad_x is not None or through_grad_y is not None:
        raise RuntimeError("the fused MMD has no second derivative; pass backend='reference'")
    # Autograd casts to the inputs' dtype after this, so a loss scale lifts fp16 gradients before they round.
    grad_x, grad_y = (
        scale(gradient, upstream) if needed and upstream is not None else None
        for gradient, needed in zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
    )
    return grad_x, grad_y, None, None, None, None, None, None, None


_library.impl("mmd", _forward, "CompositeExplicitAutograd")
torch.library.register_fake("audoformer::mmd", _fake, lib=_library)
torch.library.register_autograd("audoformer::mmd", _backward, setup_context=_save_gradients, lib=_library)

_op = torch.ops.audoformer.mmd.default


class _EagerAutograd(torch.autograd.Function):
    """The registered formula without its general argument handling, which costs as much as a small batch."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        output = _op(*arguments)
        _save_gradients(ctx, arguments, output)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Any, through_x: Any, through_y: Any) -> tuple[Tensor | None, ...]:
        # On the graph's last use the stored gradients can be scaled where they lie, with no second copy.
        needed_again = (
            torch.compiler.is_compiling()
            or torch.is_grad_enabled()
            or torch._C._autograd._get_current_graph_task_keep_graph()
        )
        return _backward(ctx, upstream, through_x, through_y, torch.mul if needed_again else Tensor.mul_)


def fused_loss(
    x: Tensor,
    y: Tensor,
    x_labels: Tensor | None,
    y_labels: Tensor | None,
    bandwidths: Tensor | None,
    weights: Tensor | None,
    unbiased: bool,
    backend: str,
) -> Tensor:
    need_grad = torch.is_grad_enabled() and (x.requires_grad or y.requires_grad)
    run = _EagerAutograd.apply if need_grad and not torch.compiler.is_compiling() else _op
    return run(x, y, x_labels, y_labels, bandwidths, weights, unbiased, need_grad, backend)[0]
