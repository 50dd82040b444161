"""A linear probe: the core's logistic regression, on all of the embeddings' axes and with a fixed penalty.

It does in a fraction of a second what SGD needs hundreds of passes through the backbone for.
"""

import torch
from torch import Tensor

from audoformer.core.head import HeadPenalty, HeadUpdate, fit_head
from audoformer.core.space import embedding_unit, principal_axes

_STEPS = 32  # enough for the predictions to settle
_RIDGE = 0.1  # as a share of the embeddings' mean variance
_FLOOR = 0.01  # the share of their mean square that is added to it, for embeddings that hardly vary
_CLASSES_AT_FULL_RIDGE = 31  # with more classes, each has fewer images to outweigh the penalty


def fit_probe(embeddings: Tensor, logits: Tensor, targets: Tensor, reach: Tensor | None = None) -> HeadUpdate:
    """The change to the head that moves `logits` towards the [N, classes] `targets`.

    `reach` is a basis of the changes to the logits that the head can make, if it cannot make them all.
    """
    classes = targets.shape[1]
    variances, mean = torch.var_mean(embeddings, dim=0, correction=0)
    spread = variances.mean() + _FLOOR * (variances + mean.square()).mean()
    ridge = _RIDGE * min(1, _CLASSES_AT_FULL_RIDGE / classes) * spread + 1e-12
    zeros = targets.new_zeros(classes)
    penalty = HeadPenalty(
        sharpness=targets.new_ones(()),
        weight_ridge=(ridge / embedding_unit(embeddings) ** 2).expand(classes),
        bias_ridge=zeros,
        offset=zeros,
    )
    axes = principal_axes(embeddings, most=embeddings.shape[1])
    update = fit_head(axes.coordinates(embeddings), axes.variances, logits, targets, penalty, _STEPS, reach)
    return update.on_embeddings(axes)
