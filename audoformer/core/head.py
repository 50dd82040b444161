"""Fit a change to the model's head: logistic regression on the principal axes, anchored to that head."""

from typing import NamedTuple

import torch
from torch import Tensor

from audoformer.core.space import Axes

_STEPS = 16
_CURVATURE = 0.4  # near the largest that a softmax has, so the steps need no line search


class HeadUpdate(NamedTuple):
    """A change to a linear head, which leaves it linear."""

    weight: Tensor
    """[width, classes]"""
    bias: Tensor
    scale: float = 1.0

    def apply(self, embeddings: Tensor, logits: Tensor) -> Tensor:
        return torch.addmm(logits, embeddings, self.weight).add_(self.bias).mul_(self.scale)

    def times(self, share: float) -> "HeadUpdate":
        return HeadUpdate(share * self.weight, share * self.bias, self.scale)

    def to(self, device: torch.device) -> "HeadUpdate":
        return HeadUpdate(self.weight.to(device), self.bias.to(device), self.scale)

    def on_embeddings(self, axes: Axes, unit: Tensor) -> "HeadUpdate":
        """From one that reads the coordinates on `axes`, and logits that were divided by `unit`."""
        weight = axes.directions @ self.weight * unit
        return HeadUpdate(weight, self.bias * unit - axes.mean @ weight, self.scale / float(unit))


class HeadPenalty(NamedTuple):
    """How closely the fit keeps to the original head. All but the first have a value for each class."""

    sharpness: Tensor
    """The factor on the original's logits."""
    weight_ridge: Tensor
    bias_ridge: Tensor
    offset: Tensor
    """Added in the fit alone, so that the head need not learn which classes are rare (logit adjustment)."""


def fit_head(
    coordinates: Tensor, variances: Tensor, logits: Tensor, targets: Tensor, penalty: HeadPenalty
) -> HeadUpdate:
    """What to add to `logits`, by Nesterov's steps. A row counts as much as its targets' sum."""
    start, shares = penalty.sharpness * logits + penalty.offset, targets.sum(dim=1, keepdim=True)
    # The bias is the weight of one more axis, which is constant.
    rows = torch.cat([coordinates, torch.ones_like(shares)], dim=1)
    ridge = torch.cat([penalty.weight_ridge.expand(len(variances), -1), penalty.bias_ridge[None]])
    rates = 1 / (_CURVATURE * torch.cat([variances, variances.new_ones(1)])[:, None] + ridge)
    weight = previous = torch.zeros_like(ridge)
    for step in range(_STEPS):
        weight, previous = previous.lerp(weight, 1 + step / (step + 3)), weight
        errors = targets - shares * torch.addmm(start, rows, weight).softmax(dim=1)
        weight = weight + rates * (rows.T @ errors / len(rows) - ridge * weight)
    weight = weight / penalty.sharpness
    return HeadUpdate(weight[:-1], weight[-1])


Anchor = HeadPenalty  # its name in an Adapter that was pickled at format 3
