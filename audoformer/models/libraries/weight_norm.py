"""Between a weight and the direction and magnitude that `weight_norm` keeps in its place."""

from collections.abc import Mapping

import torch
from torch import Tensor

# Of `torch.nn.utils.weight_norm`, and of the parametrisation that replaces it.
_ENDINGS = (
    ("weight_v", "weight_g"),
    ("parametrizations.weight.original1", "parametrizations.weight.original0"),
)


def pairs_in(keys: Mapping[str, object]) -> dict[str, tuple[str, str]]:
    """The keys of each direction and its magnitude, by the key that the weight would have."""
    return {
        f"{owner}weight": (key, owner + magnitude)
        for key in keys
        for direction, magnitude in _ENDINGS
        if (owner := key.removesuffix(direction)) != key and owner + magnitude in keys
    }


def magnitude_of(weight: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
    """Over the axes that a magnitude of this `shape` lacks; by default, that of each row."""
    axes = [axis for axis in range(weight.ndim) if (axis if shape is None else not shape or shape[axis] == 1)]
    norms: Tensor = torch.linalg.vector_norm(weight, dim=axes, keepdim=shape != ())
    return norms


def joined(direction: Tensor, magnitude: Tensor) -> Tensor:
    return direction * (magnitude / magnitude_of(direction, magnitude.shape))
