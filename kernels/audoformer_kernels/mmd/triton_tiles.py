"""The tile sizes of the Triton MMD. They follow from the shapes, never from timing, so results repeat."""

import functools
from typing import NamedTuple

import torch

from .pair_weights import PairWeights


class Tile(NamedTuple):
    own: int
    partners: int
    columns: int
    warps: int
    stages: int


# Each is the largest that fits an RTX 3090's shared memory and, to within a few words, its registers.
SMALL = Tile(own=64, partners=32, columns=64, warps=4, stages=2)
MEDIUM = Tile(own=128, partners=64, columns=32, warps=8, stages=3)
LARGE = Tile(own=128, partners=128, columns=32, warps=8, stages=3)

_MANY_ROWS = 2048
# Classes are bands on the diagonal, and most of a larger tile would miss a narrow one.
_MANY_GROUPED_ROWS = 8192
_MAX_SPLITS = 16
_MAX_PULL_VALUES = 1 << 25
_INTERPRETER_PROCESSORS = 8


def choose_tile(rows: int, pairs: PairWeights, default_bandwidths: bool, device: torch.device) -> Tile:
    if rows < (_MANY_ROWS if pairs.order is None else _MANY_GROUPED_ROWS):
        return SMALL
    if device.type == "cuda" and torch.cuda.get_device_properties(device).major < 8:
        return SMALL  # Cards before Ampere lack the shared memory for the others.
    # Loaded coefficients and a loop over bandwidths each need registers that the large tile cannot spare.
    return LARGE if pairs.coefficients is None and default_bandwidths else MEDIUM


@functools.lru_cache(maxsize=256)
def choose_splits(tile: Tile, padded_rows: int, padded_width: int, device: torch.device) -> int:
    """How many programs share a block of rows: the fewest that keep the card's processors evenly busy."""
    processors = _INTERPRETER_PROCESSORS
    if device.type == "cuda":
        processors = torch.cuda.get_device_properties(device).multi_processor_count
    slots = processors * (8 // tile.warps)  # A processor's registers hold eight of these warps.
    blocks, tiles = padded_rows // tile.own, padded_rows // tile.partners

    def duration(splits: int) -> float:
        waves = -(-blocks * splits // slots)
        return waves * (-(-tiles // splits) + 0.5)  # Starting a program costs part of a tile.

    most = min(tiles, _MAX_SPLITS, max(1, _MAX_PULL_VALUES // (padded_rows * padded_width)))
    return min(range(1, most + 1), key=duration)
