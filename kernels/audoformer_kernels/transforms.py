"""Tells whether a call is eager, traced or under a `torch.func` transform, and checks that depend on it."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})


def is_transformed() -> bool:
    """Whether the call is under a `torch.func` transform or forward-mode autograd."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def refuse_tangents(op: str, backend: str, *tensors: Tensor) -> None:
    """Raises under forward-mode autograd, whose tangents a registered op would silently drop."""
    if forward_ad._current_level < 0:
        return
    # Under nested transforms, a tangent may lie where it cannot be seen.
    if torch._C._are_functorch_transforms_active() or any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        raise RuntimeError(
            f"{op}: the {backend} back end has no forward-mode derivative; pass backend='auto'"
        )


def is_plain_eager(*tensors: Tensor) -> bool:
    """Whether the tensors have values of their own, and nothing is tracing or watching the call."""
    return (
        not torch.compiler.is_compiling()
        and _PLAIN_TYPES.issuperset(map(type, tensors))
        and not (tensors[0].is_meta or torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state())
    )


def require_non_negative(values: Tensor, message: str) -> None:
    """Raises if a value is negative. On a GPU it is a device-side assertion, so the host does not wait."""
    if not torch.compiler.is_compiling():
        values = torch.func.debug_unwrap(values)
    negative = (values < 0).any()
    if values.is_cuda or not is_plain_eager(values):
        torch._assert_async(~negative, message)
    elif negative:
        raise ValueError(f"{message} (got {values.min().item():.3g})")
