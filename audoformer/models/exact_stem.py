"""Keep a CNN's first convolution in fp32 under mixed precision.

In a dim or hazy image, the contrast is small beside the distance of the pixels from zero. bf16 rounds much of
that contrast away, and the BatchNorm that follows scales the error up. A repaired ResNet-18 then gives a
fifth of its dim images another class than it does in fp32.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

CONVOLUTIONS = (F.conv2d, torch.ops.aten.conv2d.default, torch.ops.aten.conv2d.padding)
BATCH_NORMS = (F.batch_norm, torch.ops.aten.batch_norm.default)


class ExactStem(TorchFunctionMode):
    """Within this context, autocast is off for a convolution whose input has the image's `channels`.

    Once BatchNorm has taken the mean out of its result, that can be rounded like any other activation.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self._channels = channels
        self._stem_output: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in CONVOLUTIONS and args and args[0].shape[1] == self._channels:
            # Autocast may have narrowed the input, or a weight that the module computes.
            wide_args, wide_kwargs = tree_map_only(Tensor, Tensor.float, (args, kwargs or {}))
            with torch.autocast(args[0].device.type, enabled=False):
                self._stem_output = func(*wide_args, **wide_kwargs)
            return self._stem_output
        result = func(*args, **kwargs or {})
        if func in BATCH_NORMS and args and args[0] is self._stem_output:
            self._stem_output = None
            return result.to(torch.get_autocast_dtype(result.device.type))
        return result
