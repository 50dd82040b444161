"""Which images make a batch, and how each is cropped.

Every draw is a function of the seed and a counter, so all loaders and all processes see the same data.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Stream(IntEnum):
    """The uses of random numbers. Each has its own stream, so that none changes another's draws."""

    ORDER = 0
    CROPS = 1
    HOLDOUT = 2
    METHOD = 3
    STEP = 4
    REVIEW = 5


def generator(seed: int, stream: Stream, counter: int = 0) -> np.random.Generator:
    return np.random.default_rng([stream, counter, seed])


class Crops(NamedTuple):
    corners: Tensor
    """[N, 2]: top and left."""
    flips: Tensor
    """[N]: whether each image is mirrored."""


def centre_crops(count: int, margin: int) -> Crops:
    return Crops(torch.full((count, 2), margin // 2), torch.zeros(count, dtype=torch.bool))


def random_crops(count: int, margin: int, flip: bool, seed: int, draw: int) -> Crops:
    random = generator(seed, Stream.CROPS, draw)
    corners = random.integers(0, margin, (count, 2), endpoint=True)
    return Crops(torch.from_numpy(corners), torch.from_numpy((random.random(count) < 0.5) & flip))


def even_batches(indices: Tensor, batch_size: int) -> list[Tensor]:
    """Split into batches whose sizes differ by at most one, the larger first."""
    return list(indices.tensor_split(math.ceil(len(indices) / batch_size)))


def training_batches(indices: Tensor, batch_size: int, seed: int, epoch: int) -> list[Tensor]:
    """One epoch's batches, which hold every index once, shuffled.

    The batches are even because a remainder of a few images would give BatchNorm and the diversity term
    meaningless statistics. None has fewer than two.
    """
    order = torch.from_numpy(generator(seed, Stream.ORDER, epoch).permutation(len(indices)))
    count = min(math.ceil(len(indices) / batch_size), len(indices) // 2)
    return list(indices[order].tensor_split(count))


def split_by_class(labels: Tensor, share: float, seed: int) -> tuple[Tensor, Tensor]:
    """Indices to train on and to hold out. Every class keeps an image for training."""
    random = generator(seed, Stream.HOLDOUT)
    held = torch.zeros(len(labels), dtype=torch.bool)
    for members in labels.argsort(stable=True).split(labels.bincount().tolist()):
        count = min(int(len(members) * share + 0.5), max(len(members) - 1, 0))
        held[members[random.permutation(len(members))[:count]]] = True
    return (~held).nonzero()[:, 0], held.nonzero()[:, 0]
