"""The tile sizes of the Triton MMD. They follow from the shapes, never from timing, so results repeat."""

import functools
from typing import NamedTuple

from ..triton_support import Card, blocks_of
from .pair_weights import PairWeights


class Tile(NamedTuple):
    """The shape of one step of `pairs_kernel`, and Triton's launch options for it."""

    own: int
    """The rows whose gradients a program computes."""
    partners: int
    """The rows that they are paired with in one step."""
    columns: int
    warps: int
    stages: int


# Each fits an RTX 3090's shared memory. A narrow one stands in where the other would spill registers.
SMALL = Tile(own=64, partners=32, columns=64, warps=4, stages=2)
SMALL_NARROW = SMALL._replace(columns=16, warps=8, stages=1)
MEDIUM = Tile(own=128, partners=64, columns=32, warps=8, stages=3)
MEDIUM_NARROW = MEDIUM._replace(columns=16, stages=4)
LARGE = Tile(own=128, partners=128, columns=32, warps=8, stages=3)
LARGE_NARROW = LARGE._replace(columns=16, stages=4)

_HOPPER = 9
_MANY_ROWS = 2048
# Pairs within classes lie in a narrow band on the diagonal, outside which most of a large tile would fall.
_MANY_GROUPED_ROWS = 8192
_MAX_SPLITS = 16
_MAX_PULL_VALUES = 1 << 25


def choose_tile(rows: int, pairs: PairWeights, default_bandwidths: bool, card: Card) -> Tile:
    if not card.has_tensor_cores:
        # Without tensor cores, a product takes more registers.
        return SMALL_NARROW
    many_rows = _MANY_ROWS if pairs.order is None else _MANY_GROUPED_ROWS
    if rows < many_rows:
        return SMALL
    if pairs.coefficients is None and default_bandwidths:
        return LARGE if card.generation == _HOPPER else LARGE_NARROW
    # Loaded coefficients and a loop over bandwidths each need registers that a large tile cannot spare.
    many_coefficients = pairs.coefficients is not None and pairs.coefficients.shape[1] > 2
    return MEDIUM_NARROW if many_coefficients else MEDIUM


@functools.lru_cache(maxsize=256)
def choose_splits(tile: Tile, padded_rows: int, padded_width: int, card: Card) -> int:
    """How many programs share a block of rows: the fewest that keep the card's processors evenly busy."""
    slots = card.processors * (8 // tile.warps)  # A processor's registers hold eight of these warps.
    blocks = padded_rows // tile.own
    tiles = padded_rows // tile.partners

    def duration(splits: int) -> float:
        waves = blocks_of(blocks * splits, slots)
        return waves * (blocks_of(tiles, splits) + 0.5)  # Starting a program costs part of a tile.

    most = min(tiles, _MAX_SPLITS, max(1, _MAX_PULL_VALUES // (padded_rows * padded_width)))
    return min(range(1, most + 1), key=duration)
