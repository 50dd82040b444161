"""Fit the head to labels.

The logits are a linear function of the embeddings, so this is a ridge-regularised logistic regression. It
does in a fraction of a second what SGD needs hundreds of passes through the backbone for.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_ITERATIONS = 25  # enough for the predictions to settle
_RIDGE = 0.1  # of the embeddings' mean variance
_FLOOR = 0.01  # of their mean square, for embeddings that hardly vary
_ANCHORED_FLOOR = 3.0  # the same, under a full anchor
_ANCHORED_BIAS = 0.5  # the ridge on the bias, under a full anchor
_CLASSES_AT_FULL_RIDGE = 31  # with more, each has fewer of the images to outweigh it


class HeadUpdate(NamedTuple):
    """A change to a linear head, which leaves it linear."""

    weight: Tensor
    """[width, classes]"""
    bias: Tensor
    scale: float = 1.0

    def apply(self, embeddings: Tensor, logits: Tensor) -> Tensor:
        return self.scale * (logits + embeddings @ self.weight + self.bias)


def fit_head(
    embeddings: Tensor,
    logits: Tensor,
    targets: Tensor,
    reach: Tensor | None = None,
    weights: Tensor | None = None,
    anchor: float = 0.0,
) -> HeadUpdate:
    """What moves `logits` towards the [N, classes] `targets`, by accelerated steps under a curvature bound.

    `reach` is a basis of the changes to the logits that the head can make, if it cannot make them all.
    `weights` say how much each row counts. An `anchor`, from 0 to 1, holds back the changes that would reach
    images unlike these: the bias, and weights that are large for the embeddings' own size.
    """
    counts = embeddings.new_ones(len(embeddings), 1) if weights is None else weights[:, None] / weights.mean()
    mean = (counts * embeddings).mean(dim=0)
    centred = embeddings - mean
    covariance = centred.T @ (counts * centred) / len(embeddings)
    strength = _RIDGE * min(1, _CLASSES_AT_FULL_RIDGE / targets.shape[1])
    floor = (_FLOOR + _ANCHORED_FLOOR * anchor) * (counts * embeddings.square()).mean()
    ridge = strength * (covariance.diagonal().mean() + floor) + 1e-12
    bias_ridge = _ANCHORED_BIAS * anchor
    inverse = torch.linalg.inv(covariance / 4 + ridge * torch.eye(len(mean), device=mean.device))
    weight = last_weight = embeddings.new_zeros(len(mean), targets.shape[1])
    bias = last_bias = embeddings.new_zeros(targets.shape[1])
    for iteration in range(_ITERATIONS):
        ahead = 1 + iteration / (iteration + 3)
        trial_weight, trial_bias = last_weight.lerp(weight, ahead), last_bias.lerp(bias, ahead)
        last_weight, last_bias = weight, bias
        errors = counts * (targets - (logits + centred @ trial_weight + trial_bias).softmax(dim=1))
        errors = errors if reach is None else errors @ reach @ reach.T
        weight = trial_weight + inverse @ (centred.T @ errors / len(embeddings) - ridge * trial_weight)
        bias = trial_bias + (errors.mean(dim=0) - bias_ridge * trial_bias) / (0.5 + bias_ridge)
    return HeadUpdate(weight, bias - mean @ weight)
