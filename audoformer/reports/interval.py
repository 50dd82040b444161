"""How much better one model is than another, from true labels for a random draw of where they differ.

Each such image scores +1 if only the new model is right, -1 if only the old one is, and 0 if neither is.
Every other image scores 0 whatever its class, so it needs no label.
"""

import math
from typing import NamedTuple

_Z = 1.96


class Tally(NamedTuple):
    new_right: float
    old_right: float
    labelled: int
    changed: int
    """How many images the models differ on, labelled or not."""


def gain_interval(tally: Tally) -> tuple[float, float, float]:
    """The estimate and its 95% interval, in images gained.

    It is Bonett and Price's interval for paired proportions, which adds one image to each side. It is
    narrowed for a draw without replacement, and widened for continuity, since the scores move in whole steps.
    """
    new, old, count, changed = tally
    known, rest = new - old, changed - count
    if count == 0 or rest == 0:
        return known, known - rest, known + rest
    padded = count + 2
    mean = known / padded
    variance = (new + old + 2) / padded - mean**2
    centre, half = (
        known + rest * mean,
        _Z * math.sqrt(variance * rest * changed / padded) + changed / count + 0.5,
    )
    estimate = known * changed / count
    low, high = max(centre - half, known - rest), min(centre + half, known + rest)
    return estimate, min(low, estimate), max(high, estimate)


def labels_needed(tally: Tally) -> int:
    """How many more would tell which model is better, if they fell as these did."""
    new, old, count, changed = tally
    for total in range(max(count, 1), changed) if count else ():
        _, low, high = gain_interval(Tally(new * total / count, old * total / count, total, changed))
        if low > 0 or high < 0:
            return total - count
    return changed - count
