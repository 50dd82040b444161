"""A linear probe: ridge-regularised logistic regression on the embeddings.

It does in a fraction of a second what SGD needs hundreds of passes through the backbone for.
"""

import torch
from torch import Tensor

from audoformer.core.head import HeadUpdate

_ITERATIONS = 25  # enough for the predictions to settle
_RIDGE = 0.1  # of the embeddings' mean variance
_FLOOR = 0.01  # of their mean square, for embeddings that hardly vary
_CLASSES_AT_FULL_RIDGE = 31  # with more, each has fewer of the images to outweigh it
_ROWS_AT_ONCE = 8192


def fit_probe(embeddings: Tensor, logits: Tensor, targets: Tensor, reach: Tensor | None = None) -> HeadUpdate:
    """What moves `logits` towards the [N, classes] `targets`, by accelerated steps under a curvature bound.

    `reach` is a basis of the changes to the logits that the head can make, if it cannot make them all.
    """
    count, mean = len(embeddings), embeddings.mean(dim=0)
    centred = embeddings - mean
    covariance = centred.T @ centred / count
    variance = covariance.diagonal().mean()
    strength = _RIDGE * min(1, _CLASSES_AT_FULL_RIDGE / targets.shape[1])
    ridge = strength * (variance + _FLOOR * (variance + mean.square().mean())) + 1e-12
    inverse = torch.linalg.inv(covariance / 4 + ridge * torch.eye(len(mean), device=mean.device))
    weight = last_weight = embeddings.new_zeros(len(mean), targets.shape[1])
    bias = last_bias = embeddings.new_zeros(targets.shape[1])
    for iteration in range(_ITERATIONS):
        ahead = 1 + iteration / (iteration + 3)
        weight, last_weight = last_weight.lerp(weight, ahead), weight
        bias, last_bias = last_bias.lerp(bias, ahead), bias
        weight_pull, bias_pull = torch.zeros_like(weight), torch.zeros_like(bias)
        for rows, old, wanted in zip(
            *(part.split(_ROWS_AT_ONCE) for part in (centred, logits, targets)), strict=True
        ):
            errors = (wanted - (rows @ weight + old + bias).softmax(dim=1)) / count
            weight_pull.addmm_(rows.T, errors)
            bias_pull += errors.sum(dim=0)
        if reach is not None:
            weight_pull, bias_pull = (pull @ reach @ reach.T for pull in (weight_pull, bias_pull))
        weight, bias = weight + inverse @ (weight_pull - ridge * weight), bias + 2 * bias_pull
    return HeadUpdate(weight, bias - mean @ weight)
