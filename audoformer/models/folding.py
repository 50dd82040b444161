"""Prepare a CNN's convolutions for a long pass without gradients.

A BatchNorm that follows a convolution is folded into its weights, and the weights are kept in the type and
the memory layout that the pass needs. The module is not changed, and may be any code or a trace.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from audoformer.models.backbone import Backbone
from audoformer.models.exact_stem import BATCH_NORMS, CONVOLUTIONS
from audoformer.models.fingerprint import depends_on_batch, in_eval_mode
from audoformer.models.module_backbone import ModuleBackbone, agree
from audoformer.runtime.hardware import without_tf32


class _Affine(NamedTuple):
    """What a BatchNorm in eval mode does to each channel."""

    scale: Tensor
    offset: Tensor


@torch.no_grad()
def folded_convolutions(backbone: Backbone) -> AbstractContextManager[Any]:
    """A context in which the backbone runs faster. It can be entered many times, until a weight changes."""
    if (
        not isinstance(backbone, ModuleBackbone)
        or not backbone.takes_channels_last
        or depends_on_batch(backbone)
    ):
        return nullcontext()
    images = backbone.probe(2)
    with in_eval_mode(backbone), without_tf32():
        with _FindNorms(backbone) as found:
            expected = backbone.embed(images)
        with _Folded(found.norms):
            can_fold = agree(backbone.embed(images), expected)
    # Folding is wrong where something else reads the convolution's result too, as in a pre-activation ResNet.
    return _Folded(found.norms if can_fold else dict.fromkeys(found.norms))


class _FindNorms(TorchFunctionMode):
    """Notes the weight of each convolution that runs, and the BatchNorm that reads its result, if any."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        self.norms: dict[Tensor, _Affine | None] = {}
        self._parameters = set(backbone.parameters())  # a weight that is computed would be new in each pass
        self._latest: tuple[Tensor, Tensor] | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func in CONVOLUTIONS and len(args) > 2 and args[1] in self._parameters:
            self.norms[args[1]] = None
            self._latest = args[1], result
        elif func in BATCH_NORMS and self._latest and args[0] is self._latest[1]:
            zeros_and_ones = torch.arange(2.0, device=result.device).view(2, 1, 1, 1)
            of_zero, of_one = func(zeros_and_ones.repeat(1, result.shape[1], 1, 1), *args[1:], **kwargs or {})
            self.norms[self._latest[0]] = _Affine((of_one - of_zero).flatten(), of_zero.flatten())
        return result


class _Folded(TorchFunctionMode):
    """Runs each convolution of `norms` with its BatchNorm folded in, and then skips that BatchNorm."""

    def __init__(self, norms: dict[Tensor, _Affine | None]) -> None:
        super().__init__()
        self._norms = norms
        self._prepared: dict[Tensor, tuple[Tensor, Tensor | None]] = {}
        self._normalised: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in CONVOLUTIONS and len(args) > 2 and args[1] in self._norms:
            inputs, weight, bias, *rest = args
            if weight not in self._prepared:
                self._prepared[weight] = _prepare(weight, bias, self._norms[weight])
            result = func(inputs, *self._prepared[weight], *rest, **kwargs or {})
            self._normalised = result if self._norms[weight] else None
            return result
        if func in BATCH_NORMS and args[0] is self._normalised:
            self._normalised = None
            return args[0]
        return func(*args, **kwargs or {})


def _prepare(weight: Tensor, bias: Tensor | None, norm: _Affine | None) -> tuple[Tensor, Tensor | None]:
    if norm:
        weight = weight * norm.scale.view(-1, 1, 1, 1)
        bias = norm.offset if bias is None else bias * norm.scale + norm.offset
    device = weight.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
    return weight.to(dtype, memory_format=torch.channels_last), bias
