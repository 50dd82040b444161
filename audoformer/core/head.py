"""Fits a change to a model's linear head, by logistic regression with an L2 penalty on the change."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.space import Axes

_ROWS_AT_ONCE = 8192


class HeadUpdate(NamedTuple):
    """A change to a linear head: the new logits are `scale * (logits + embeddings @ weight + bias)`."""

    weight: Tensor
    """[width, classes]"""
    bias: Tensor
    scale: float = 1.0

    def apply(self, embeddings: Tensor, logits: Tensor) -> Tensor:
        return torch.addmm(logits, embeddings, self.weight).add_(self.bias).mul_(self.scale)

    def times(self, share: float) -> "HeadUpdate":
        """This share of the change, at the same scale."""
        return HeadUpdate(share * self.weight, share * self.bias, self.scale)

    def to(self, device: torch.device) -> "HeadUpdate":
        return HeadUpdate(self.weight.to(device), self.bias.to(device), self.scale)

    def on_embeddings(self, axes: Axes, unit: Tensor | float = 1.0) -> "HeadUpdate":
        """The same change for raw embeddings and logits.

        This update must read coordinates on `axes`, and logits that were divided by `unit`.
        """
        weight = axes.directions @ self.weight * unit
        return HeadUpdate(weight, self.bias * unit - axes.mean @ weight, self.scale / float(unit))


class HeadPenalty(NamedTuple):
    """How closely a fit keeps to the original head."""

    sharpness: Tensor
    """A factor on the original logits during the fit."""
    weight_ridge: Tensor
    """[classes]: the L2 penalty on the change to each class's weights."""
    bias_ridge: Tensor
    """[classes]: the L2 penalty on the change to each class's bias."""
    offset: Tensor
    """[classes]: added during the fit only, so that the head need not learn which classes are rare.

    This is known as logit adjustment.
    """


class Descent(NamedTuple):
    """How many steps a fit takes, and the loss's assumed curvatures, whose inverses are the step sizes.

    A softmax's curvature is at most 0.5, so values near that need no line search.
    """

    steps: int
    weight_curvature: float
    bias_curvature: float


_DESCENT = Descent(steps=16, weight_curvature=0.4, bias_curvature=0.4)  # the networks were trained with it


def fit_head(
    coordinates: Tensor,
    variances: Tensor,
    logits: Tensor,
    targets: Tensor,
    penalty: HeadPenalty,
    descent: Descent = _DESCENT,
    reach: Tensor | None = None,
) -> HeadUpdate:
    """The change to `logits` that fits the [N, classes] `targets`, by Nesterov's accelerated gradient.

    The `coordinates` are centred and on principal axes, so their `variances` give each axis its step size.
    A row weighs as much as the sum of its targets. `reach` is an orthonormal [classes, rank] basis of the
    changes to the logits that are allowed, if not all are.
    """
    # The bias is the weight of one more axis, which is constant.
    rows = F.pad(coordinates, (0, 1), value=1.0)
    ridge = torch.cat([penalty.weight_ridge.expand(len(variances), -1), penalty.bias_ridge[None]])
    curvatures = F.pad(descent.weight_curvature * variances, (0, 1), value=descent.bias_curvature)
    step_sizes = 1 / (curvatures[:, None] + ridge)
    start = penalty.sharpness * logits + penalty.offset
    row_weights = targets.sum(dim=1, keepdim=True)
    tiles = list(
        zip(*(part.split(_ROWS_AT_ONCE) for part in (rows, start, targets, row_weights)), strict=True)
    )

    weight = previous = torch.zeros_like(ridge)
    for step in range(descent.steps):
        momentum = step / (step + 3)
        ahead = previous.lerp(weight, 1 + momentum)
        gradient = ridge * ahead
        for tile_rows, tile_start, tile_targets, tile_weights in tiles:
            probs = torch.addmm(tile_start, tile_rows, ahead).softmax(dim=1)
            errors = tile_weights * probs - tile_targets
            gradient = torch.addmm(gradient, tile_rows.T, errors, alpha=1 / len(rows))
        if reach is not None:
            gradient = gradient @ reach @ reach.T
        previous = weight
        weight = ahead - step_sizes * gradient
    weight = weight / penalty.sharpness
    return HeadUpdate(weight[:-1], weight[-1])
