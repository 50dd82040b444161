"""Convert between a weight and the direction and magnitude that `weight_norm` keeps in its place."""

from collections.abc import Collection

import torch
from torch import Tensor

# How the keys of a direction and its magnitude end, under `torch.nn.utils.weight_norm` and its successor.
_ENDINGS = (
    ("weight_v", "weight_g"),
    ("parametrizations.weight.original1", "parametrizations.weight.original0"),
)


def pairs_in(keys: Collection[str]) -> dict[str, tuple[str, str]]:
    """Map the key that each plain weight would have to the keys of its direction and its magnitude."""
    pairs = {}
    for key in keys:
        for direction, magnitude in _ENDINGS:
            layer = key.removesuffix(direction)
            if key.endswith(direction) and layer + magnitude in keys:
                pairs[f"{layer}weight"] = (key, layer + magnitude)
    return pairs


def magnitude_of(weight: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
    """The weight's norms, as a magnitude of this `shape`. By default there is one for each row."""
    if shape is None:
        axes = list(range(1, weight.ndim))
    else:
        axes = [axis for axis in range(weight.ndim) if shape == () or shape[axis] == 1]
    norms: Tensor = torch.linalg.vector_norm(weight, dim=axes, keepdim=shape != ())
    return norms


def joined(direction: Tensor, magnitude: Tensor) -> Tensor:
    """The plain weight."""
    return direction * (magnitude / magnitude_of(direction, magnitude.shape))
