"""A linear probe: the core's logistic regression, on all of the embeddings' axes and with a fixed penalty.

It does in a fraction of a second what SGD needs hundreds of passes through the backbone for.
"""

from torch import Tensor

from audoformer.core.head import Descent, HeadPenalty, HeadUpdate, fit_head
from audoformer.core.space import Axes, eigendecomposition

_DESCENT = Descent(steps=25, weight_curvature=0.25, bias_curvature=0.5)  # enough for predictions to settle
_RIDGE = 0.1  # as a share of the embeddings' mean variance
_FLOOR = 0.01  # the share of their mean square that is added to it, for embeddings that hardly vary
_CLASSES_AT_FULL_RIDGE = 31  # with more classes, each has fewer images to outweigh the penalty


def fit_probe(embeddings: Tensor, logits: Tensor, targets: Tensor, reach: Tensor | None = None) -> HeadUpdate:
    """The change to the head that moves `logits` towards the [N, classes] `targets`.

    `reach` is a basis of the changes to the logits that the head can make, if it cannot make them all.
    """
    mean = embeddings.mean(dim=0)
    centred = embeddings - mean
    variances, directions = eigendecomposition(centred.T @ centred / len(centred))

    classes = targets.shape[1]
    spread = variances.mean() + _FLOOR * (variances.mean() + mean.square().mean())
    ridge = _RIDGE * min(1, _CLASSES_AT_FULL_RIDGE / classes) * spread + 1e-12
    zeros = targets.new_zeros(classes)
    penalty = HeadPenalty(
        sharpness=targets.new_ones(()), weight_ridge=ridge.expand(classes), bias_ridge=zeros, offset=zeros
    )
    update = fit_head(centred @ directions, variances, logits, targets, penalty, _DESCENT, reach)
    return update.on_embeddings(Axes(mean, directions, variances))
