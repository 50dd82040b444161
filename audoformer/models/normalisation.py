"""Find a model's BatchNorm statistics, and renew them from new images.

A layer is known by its `running_mean` and `running_var`, so frozen, synchronised and fused kinds all count.
Layers stay in eval mode: new statistics are written into those buffers just before a layer reads them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from audoformer.models.heap import in_chunks

_EPSILON = 1e-5  # BatchNorm's own, which keeps a dead channel's variance from being 0


class Statistics(NamedTuple):
    """The mean and the variance of each channel of one layer's input."""

    mean: Tensor
    variance: Tensor


Visit = Callable[[Tensor, Statistics], None]
"""Called with a layer's input, as [images, channels, positions], and with the layer's own buffers."""


def has_statistics(module: nn.Module) -> bool:
    """Whether any layer has statistics to renew. A ViT has none."""
    return bool(_layers_with_statistics(module))


def copy_statistics(module: nn.Module) -> list[Statistics]:
    """A copy of every layer's statistics, on the CPU."""
    return [
        Statistics(layer.running_mean.to("cpu", copy=True), layer.running_var.to("cpu", copy=True))
        for layer in _layers_with_statistics(module)
    ]


def set_statistics(module: nn.Module, statistics: Sequence[Statistics]) -> None:
    """Put back what `copy_statistics` gave."""
    for layer, (mean, variance) in zip(_layers_with_statistics(module), statistics, strict=True):
        layer.running_mean.copy_(mean)
        layer.running_var.copy_(variance)


def scales_and_offsets(module: nn.Module) -> list[nn.Parameter]:
    """The trainable parameters of every normalisation layer, whether or not it has statistics."""
    # By name, since timm and transformers have such layers that share no base class with torch's.
    layers = [layer for layer in module.modules() if "norm" in type(layer).__name__.lower()]
    return [weight for layer in layers for weight in layer.parameters(recurse=False) if weight.requires_grad]


def remember_norm_layers(module: nn.Module) -> Callable[[], None]:
    """A function that gives the normalisation layers back the statistics and weights that they have now."""
    statistics = copy_statistics(module)
    weights = {weight: weight.detach().clone() for weight in scales_and_offsets(module)}

    def restore() -> None:
        set_statistics(module, statistics)
        for weight, value in weights.items():
            weight.data.copy_(value)

    return restore


@contextmanager
def visiting_layers(module: nn.Module, visit: Visit) -> Iterator[None]:
    """Within this, a forward pass calls `visit` before each layer that has statistics."""

    def before(inputs: Tensor, mean: Tensor, variance: Tensor) -> None:
        visit(inputs.reshape(len(inputs), len(mean), -1), Statistics(mean, variance))

    def before_layer(layer: Any, arguments: tuple[Tensor, ...]) -> None:
        before(arguments[0], layer.running_mean, layer.running_var)

    with ExitStack() as stack:
        for layer in _layers_with_statistics(module):
            stack.enter_context(layer.register_forward_pre_hook(before_layer))
        stack.enter_context(_BeforeTracedBatchNorm(before))
        yield


class Renewal:
    """A `Visit` that moves each layer's statistics towards those of the images that have passed so far.

    A layer's shift is the mean squared distance between the two, in standard deviations.

    Images differ from each other, so another mix of classes would shift a layer's statistics even if the
    camera were the same. Each layer therefore moves only by the share of its shift that exceeds `caution`
    times the spread between images, as a James-Stein estimate does. A caution of 0 is plain AdaBN, and an
    infinite one changes nothing.
    """

    def __init__(self, caution: float) -> None:
        self._caution = caution
        # By the identity of a layer's buffer, because a traced module has no layer objects.
        self._stored: dict[int, Statistics] = {}
        self._of_each_image: dict[int, list[Statistics]] = {}
        self._met: dict[int, Tensor] = {}
        self._remaining: dict[int, Tensor] = {}

    @property
    def remaining_shift(self) -> float:
        """The shift that is left in the first half of the layers, which a camera moves most."""
        shifts = list(self._remaining.values())
        return _mean_of(shifts[: math.ceil(len(shifts) / 2)])

    @property
    def late_shift(self) -> float:
        """The shift that each layer of the second half met, with the layers before it renewed already."""
        shifts = list(self._met.values())
        return _mean_of(shifts[len(shifts) // 2 :])

    def __call__(self, inputs: Tensor, buffers: Statistics) -> None:
        layer = id(buffers.mean)
        if layer not in self._stored:
            self._stored[layer] = Statistics(buffers.mean.clone(), buffers.variance.clone())
            self._of_each_image[layer] = []
        stored = self._stored[layer]
        self._of_each_image[layer].append(statistics_of_each_image(inputs))

        image_means = torch.cat([batch.mean for batch in self._of_each_image[layer]])
        image_variances = torch.cat([batch.variance for batch in self._of_each_image[layer]])
        mean = image_means.mean(dim=0)
        squared_offsets = (image_means - mean).square()
        image_squares = image_variances + squared_offsets + _EPSILON
        variance = image_squares.mean(dim=0)
        stored_variance = stored.variance + _EPSILON

        # Both have a term for the means, and one for the logarithms of the standard deviations.
        shift_of_means = (mean - stored.mean).square() / (variance * stored_variance).sqrt()
        shift_of_scales = (variance / stored_variance).log().square() / 4
        shift = (shift_of_means + shift_of_scales).mean()
        spread_of_means = squared_offsets.mean(dim=0) / variance
        spread_of_scales = image_squares.log().var(dim=0, correction=0) / 4
        spread = (spread_of_means + spread_of_scales).mean()

        amount = (1 - self._caution * spread / shift).nan_to_num(nan=0.0).clamp(min=0)
        self._met[layer] = shift
        self._remaining[layer] = shift * (1 - amount).square()
        buffers.mean.copy_(stored.mean + amount * (mean - stored.mean))
        # Contrast is a factor, so the variance moves on a logarithmic scale.
        growth = (variance / stored_variance) ** amount - 1
        buffers.variance.copy_((stored.variance + growth * stored_variance).clamp(min=0))


def statistics_of_each_image(inputs: Tensor) -> Statistics:
    """[images, channels] means and variances, in fp32, of a layer's [images, channels, positions] input."""
    means, variances = [], []
    for chunk in in_chunks(inputs, 4 * inputs[0].numel()):
        values = chunk.to(torch.float32, copy=True)
        means.append(values.mean(dim=2))
        variances.append(values.sub_(means[-1][:, :, None]).square_().mean(dim=2))
    return Statistics(torch.cat(means), torch.cat(variances))


def _mean_of(shifts: list[Tensor]) -> float:
    return float(torch.stack(shifts).mean()) if shifts else 0.0


def _layers_with_statistics(module: nn.Module) -> list[Any]:
    return [
        layer
        for layer in module.modules()
        if isinstance(getattr(layer, "running_mean", None), Tensor)
        and isinstance(getattr(layer, "running_var", None), Tensor)
    ]


class _BeforeTracedBatchNorm(TorchFunctionMode):
    """A traced module keeps its layers' buffers, but calls the operation itself, so no hook runs."""

    def __init__(self, before: Callable[[Tensor, Tensor, Tensor], None]) -> None:
        super().__init__()
        self._before = before

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.batch_norm.default:
            inputs, _, _, mean, variance = args[:5]
            if mean is not None:
                self._before(inputs, mean, variance)
        return func(*args, **(kwargs or {}))
