"""Bring pixels of more than 8 bits, as scientific cameras and NumPy save them, down to 8."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from PIL import Image

WARNING = "audoformer warning"
"""The key, in a picture's `info`, of what had to be assumed. Its value is worded to follow "3 images"."""
STRIP_PIXELS = 2**21
# Resampling carries floats a little past black and white.
_OVERSHOOT = 0.02
# A range that would leave the brightest pixel below this share of white is taken for the wrong range.
_NEARLY_BLACK = 1 / 16


class _Range(NamedTuple):
    """The values that become black and white."""

    black: float
    white: float
    warning: str | None = None


def from_array(values: np.ndarray) -> Image.Image:
    """An 8-bit picture from [height, width] or [height, width, channels] numbers of any type."""
    count = min(math.ceil(values.size / STRIP_PIXELS), len(values))
    return from_strips(lambda: np.array_split(values, count))


def from_strips(strips: Callable[[], Iterable[np.ndarray]]) -> Image.Image:
    """An 8-bit picture from horizontal strips, so that a large one is never held whole as floats.

    `strips` is called twice: to find the range of the values, and to scale them.
    """
    black, white, warning = _range_of(strips())
    parts = []
    for strip in strips():
        levels = np.nan_to_num((strip.astype(float) - black) * (255 / (white - black)))
        parts.append(np.rint(levels.clip(0, 255)).astype(np.uint8))
    picture = Image.fromarray(np.concatenate(parts))
    if warning:
        picture.info[WARNING] = f"{warning} (if the model was trained otherwise, save them with 8 bits)"
    return picture


def _range_of(strips: Iterable[np.ndarray]) -> _Range:
    low = math.inf
    high = -math.inf
    is_widened = True  # 8 bits are widened to 16 or 32 by a factor that 257 divides
    for strip in strips:
        dtype = strip.dtype
        finite = strip[np.isfinite(strip)] if dtype.kind == "f" else strip
        if finite.size:
            low = min(low, float(finite.min()))
            high = max(high, float(finite.max()))
        if dtype.kind != "f":
            is_widened = is_widened and not (strip % np.uint16(257)).any()
    if dtype.kind == "f":
        return _range_of_floats(low, high)
    if dtype == np.int8 and low < 0:
        return _Range(-128, 127)
    return _range_of_integers(low, high, is_widened)


def _range_of_integers(low: float, high: float, is_widened: bool) -> _Range:
    if is_widened and low >= 0 and 2**24 <= high < 2**32:
        return _Range(0, 2**32 - 1)
    if low < 0 or high >= 2**16:
        return _stretched(low, high)
    if is_widened or high >= 2**14:
        return _Range(0, 2**16 - 1)
    # A camera writes its 10, 12 or 14 bits into 16 without scaling them.
    bits = next(bits for bits in (8, 10, 12, 14) if high < 2**bits)
    return _Range(0, 2**bits - 1, f"use only their lowest {bits} bits, which are taken for the range")


def _range_of_floats(low: float, high: float) -> _Range:
    for white in (1, 255):
        is_inside = low >= -_OVERSHOOT * white and high <= (1 + _OVERSHOOT) * white
        if is_inside and (high >= _NEARLY_BLACK * white or high <= low):
            return _Range(0, white)
    return _stretched(low, high)


def _stretched(low: float, high: float) -> _Range:
    if high <= low:  # a flat picture becomes black
        high = low + max(abs(low), 1)
    return _Range(
        low, high, "have values in no usual range, so each is stretched from its lowest to its highest"
    )
