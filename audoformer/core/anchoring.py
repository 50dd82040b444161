"""What the head is asked to give: the labels where the images cover the classes, and else the least change.

A head fitted to hard labels learns that a class with no images does not exist, and forgets it.
"""

from functools import partial

import torch
from torch import Tensor

from audoformer.core.tiles import by_rows

_ENOUGH = 4.0  # images of a class, for about two thirds of full evidence
_COVERAGE_POWER = 8  # a head that is free of its anchor harms every missing class, so few may be missing
_LEAD = 1.0  # in logits, by which a changed label beats the class that it replaces
_SOFT_LEAD = 0.5  # and by which any label beats the next class in the graph's probs
_SMOOTHING = 0.1  # of the free targets, as in the source stage


def covered_share(counts: Tensor) -> float:
    """Of the classes, by these counts of their images: the share that has enough."""
    return float(_sufficiency(counts).mean())


def coverage(counts: Tensor) -> float:
    """From 0 to 1: how far images with these class counts speak for all the classes."""
    return covered_share(counts) ** _COVERAGE_POWER


def density(counts: Tensor) -> float:
    """From 0 to 1: how far an image has others of its class."""
    return float((counts * _sufficiency(counts)).sum() / counts.sum())


def anchored_targets(original_logits: Tensor, probs: Tensor, labels: Tensor, freedom: float) -> Tensor:
    """With `freedom` 1 the smoothed `probs`, and with 0 the original model's; both led by `labels`."""
    return by_rows(partial(_targets, freedom), original_logits, probs, labels)


def _targets(freedom: float, original_logits: Tensor, probs: Tensor, labels: Tensor) -> Tensor:
    own = original_logits.argmax(dim=1, keepdim=True) == labels[:, None]
    kept = original_logits.where(own, _led_by(labels, original_logits, _LEAD))
    free = _led_by(labels, (probs * (1 - _SMOOTHING) + _SMOOTHING / probs.shape[1]).log(), _SOFT_LEAD)
    return kept.softmax(dim=1).lerp(free.softmax(dim=1), freedom)


def _led_by(labels: Tensor, logits: Tensor, lead: float) -> Tensor:
    rival = logits.scatter(1, labels[:, None], -torch.inf).amax(dim=1, keepdim=True)
    return logits.scatter_reduce(1, labels[:, None], rival + lead, "amax")


def _sufficiency(counts: Tensor) -> Tensor:
    return 1 - (-(counts / _ENOUGH).square()).exp()
