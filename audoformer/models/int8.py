"""Frozen linear layers as products of 8-bit integers, on an x86 CPU.

Each token has its own scale and zero point, so nothing is calibrated and no image affects another.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# AVX2 sums two products in 16 bits, which 2 * 255 * 64 just fits.
_LARGEST_WEIGHT = 64
# A layer that reads only the class token, or a pooled one, is cheap and is left exact.
_FEWEST_TOKENS = 16
_TINY = 1e-30


class _Packed:
    """A linear layer's weight in int8, with a scale for each row. Calling it applies the layer."""

    def __init__(self, weight: Tensor) -> None:
        self._scales = weight.abs().amax(dim=1).clamp(min=_TINY) / _LARGEST_WEIGHT
        levels = (weight / self._scales[:, None]).round_()
        self._row_sums = levels.sum(dim=1) * self._scales
        self._weight = torch.ops.onednn.qlinear_prepack(levels.to(torch.int8), None)
        self._zeros = torch.zeros(len(weight), dtype=torch.long)

    def __call__(self, x: Tensor, bias: Tensor | None) -> Tensor:
        rows = x.flatten(0, -2).contiguous()
        low = rows.amin(dim=1, keepdim=True).clamp(max=0)
        high = rows.amax(dim=1, keepdim=True).clamp(min=0)
        step = ((high - low) / 254).clamp(min=_TINY)
        # The zero point is a whole number. Most values after a GELU are nearly 0, and would otherwise all be
        # rounded the same way.
        zero = (-low / step).ceil()
        # Torch's direct conversion to uint8 takes three times as long.
        levels = (rows * step.reciprocal()).add_(zero + 0.5).to(torch.int16).to(torch.uint8)
        # oneDNN has one scale and zero point for all tokens. It gets 1 and 0, and ours are applied below.
        out: Tensor = torch.ops.onednn.qlinear_pointwise(
            levels,
            1.0,
            0,
            self._weight,
            self._scales,
            self._zeros,
            None,
            1.0,
            0,
            torch.float32,
            "none",
            [],
            "",
        )
        out.addcmul_(zero, self._row_sums, value=-1)
        out = out.mul_(step) if bias is None else torch.addcmul(bias, out, step, out=out)
        return out.unflatten(0, x.shape[:-1])


class Int8Linears(TorchFunctionMode):
    """Within this context, `F.linear` with one of these weights runs in int8. The weights must not change."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self._packed: dict[Tensor, _Packed | None] = dict.fromkeys(w for w in weights if w.ndim == 2)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and len(args) == 3:
            x, weight, bias = args
            if weight in self._packed and x.shape[1:-1].numel() >= _FEWEST_TOKENS and not x.requires_grad:
                packed = self._packed[weight] or _Packed(weight)
                self._packed[weight] = packed
                return packed(x, bias)
        if func is F.gelu and self._packed and not args[0].requires_grad:
            return func(
                args[0]
            )  # exact, since the tanh form is within 0.0005 and four times as slow on a CPU
        return func(*args, **kwargs or {})


def frozen_layers_in(precision: str, backbone: nn.Module, trains: bool = True) -> AbstractContextManager[Any]:
    """A context in which the backbone's frozen layers run in int8, if that is the `precision`.

    It can be entered many times, and packs each weight once. Unless `trains`, every layer counts as frozen.
    """
    frozen = (weight for weight in backbone.parameters() if not (trains and weight.requires_grad))
    return Int8Linears(frozen) if precision == "int8" else nullcontext()
