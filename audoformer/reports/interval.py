"""How much better one model is than another, from true labels for a random draw of where they differ.

Each such image scores +1 if only the new model is right, -1 if only the old one is, and 0 if neither is.
Every other image scores 0 whatever its class, so it needs no label.

The interval is a confidence sequence by betting (Waudby-Smith and Ramdas, 2024), for a draw without
replacement. A gambler bets that the scores add up to more than some total. If they do not, the chance that
his wealth ever grows 40 times is at most 1 in 40 (Ville's inequality). With a second gambler who bets on
less, the totals that neither has refuted hold the true one after every label at once, with probability 95%.
"""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

_REFUTING_WEALTH = 40
_STAKES = np.linspace(0.05, 0.95, 10)
"""The wealth is split evenly, and each part always stakes one of these shares of itself."""
_MOST_LABELS_AHEAD = 2000


def gain_interval(scores: Sequence[int], changed: int) -> tuple[float, float, float]:
    """The estimated gain and the ends of its 95% interval, as numbers of images.

    `scores` are in the order of the draw, and `changed` counts the images that they are drawn from.
    """
    drawn = np.array(scores, dtype=int)
    estimate = sum(scores) * changed / max(len(scores), 1)
    low = _lowest_total(drawn, changed)
    high = -_lowest_total(-drawn, changed)
    return estimate, min(low, estimate), max(high, estimate)


def labels_needed(scores: Sequence[int], changed: int) -> int:
    """How many more labels would tell which model is better, if they repeated these scores."""
    count = min(changed, len(scores) + _MOST_LABELS_AHEAD)
    # With this sign, +1 is a point for the model that leads now.
    repeated = np.resize(scores, count) * int(np.sign(sum(scores)))
    unlabelled = changed - np.arange(1, count + 1)
    cannot_be_caught = repeated.cumsum() > unlabelled
    is_decided = cannot_be_caught | _refutes(repeated, 0, changed)
    deciding = np.flatnonzero(is_decided[len(scores) :])
    return int(deciding[0]) + 1 if len(deciding) else changed - len(scores)


def _lowest_total(scores: np.ndarray, changed: int) -> int:
    """The lowest sum of all scores that is possible and not refuted.

    A lower total only makes the gambler richer, so a binary search finds it.
    """
    unlabelled = changed - len(scores)
    possible = range(int(scores.sum()) - unlabelled, int(scores.sum()) + unlabelled)

    def stands(total: int) -> bool:
        return len(scores) == 0 or not _refutes(scores, total, changed)[-1]

    return possible.start + bisect_left(possible, True, key=stands)


def _refutes(scores: np.ndarray, total: int, changed: int) -> np.ndarray:
    """After each score, whether the gambler has shown the sum of all scores to be over `total`."""
    earlier_sum = scores.cumsum() - scores
    expected = (total - earlier_sum) / (changed - np.arange(len(scores)))
    payout = (scores + 1) / np.maximum(expected + 1, 1e-9)
    log_wealth = np.log1p(_STAKES * (payout[:, None] - 1)).cumsum(axis=0)
    return np.asarray(np.logaddexp.reduce(log_wealth, axis=1) >= np.log(_REFUTING_WEALTH * len(_STAKES)))
