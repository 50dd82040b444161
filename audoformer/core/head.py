"""Fit the head to labels.

The logits are a linear function of the embeddings, so this is a ridge-regularised logistic regression. It
does in a fraction of a second what SGD needs hundreds of passes through the backbone for.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from audoformer.core.tiles import by_rows, is_large, product, tiles

_ITERATIONS = 25  # enough for the predictions to settle
_RIDGE = 0.1  # of the embeddings' mean variance
_FLOOR = 0.01  # of their mean square, for embeddings that hardly vary
_ANCHORED_FLOOR = 3.0  # the same, under a full anchor
_ANCHORED_BIAS = 0.5  # the ridge on the bias, under a full anchor
_CLASSES_AT_FULL_RIDGE = 31  # with more, each has fewer of the images to outweigh it
_BATCH = 4096, 16_384  # the rows in a step on a large target: a quarter of them, within these bounds
_CURVATURE_BATCHES = 4


class HeadUpdate(NamedTuple):
    """A change to a linear head, which leaves it linear."""

    weight: Tensor
    """[width, classes]"""
    bias: Tensor
    scale: float = 1.0

    def apply(self, embeddings: Tensor, logits: Tensor) -> Tensor:
        return by_rows(
            lambda rows, old: self.scale * (old + product(rows, self.weight) + self.bias), embeddings, logits
        )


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

    The steps are short, and their sum is what counts, so on a large target each sees only some of the rows.
    """
    counts = embeddings.new_ones(len(embeddings)) if weights is None else weights / weights.mean()
    mean = counts @ embeddings / len(embeddings)

    def centred_tiles(rows: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        for (part,) in tiles(rows):
            centred, old, wanted = (values.index_select(0, part) for values in (embeddings, logits, targets))
            yield centred.sub_(mean), old, wanted, counts[part, None] / len(rows)

    batches = _batches(counts)
    whole = list(centred_tiles(batches[0])) if len(batches) == 1 else None
    covariance = mean.new_zeros(len(mean), len(mean))
    for centred, _, _, shares in whole or centred_tiles(torch.cat(batches[:_CURVATURE_BATCHES])):
        covariance.addmm_(centred.T, shares * centred)
    variance = covariance.diagonal().mean()
    strength = _RIDGE * min(1, _CLASSES_AT_FULL_RIDGE / targets.shape[1])
    floor = (_FLOOR + _ANCHORED_FLOOR * anchor) * (variance + mean.square().mean())
    ridge = strength * (variance + floor) + 1e-12
    bias_ridge = _ANCHORED_BIAS * anchor
    inverse = torch.linalg.inv(covariance / 4 + ridge * torch.eye(len(mean), device=mean.device))
    weight = last_weight = embeddings.new_zeros(len(mean), targets.shape[1])
    bias = last_bias = embeddings.new_zeros(targets.shape[1])
    for iteration in range(_ITERATIONS):
        ahead = 1 + iteration / (iteration + 3)
        trial_weight, trial_bias = last_weight.lerp(weight, ahead), last_bias.lerp(bias, ahead)
        last_weight, last_bias = weight, bias
        weight_pull, bias_pull = torch.zeros_like(weight), torch.zeros_like(bias)
        for centred, old, wanted, shares in whole or centred_tiles(batches[iteration % len(batches)]):
            probs = product(centred, trial_weight).add_(old).add_(trial_bias).softmax(dim=1)
            errors = (wanted - probs).mul_(shares)
            weight_pull.addmm_(centred.T, errors)
            bias_pull += errors.sum(dim=0)
        if reach is not None:
            weight_pull, bias_pull = (pull @ reach @ reach.T for pull in (weight_pull, bias_pull))
        weight = trial_weight + product(inverse, weight_pull - ridge * trial_weight)
        bias = trial_bias + (bias_pull - bias_ridge * trial_bias) / (0.5 + bias_ridge)
    return HeadUpdate(weight, bias - mean @ weight)


def _batches(counts: Tensor) -> tuple[Tensor, ...]:
    if not is_large(counts):
        return (torch.arange(len(counts), device=counts.device),)
    size = min(max(len(counts) / 4, _BATCH[0]), _BATCH[1])
    order = torch.randperm(len(counts), generator=torch.Generator().manual_seed(0)).to(counts.device)
    return order.tensor_split(math.ceil(len(counts) / size))
