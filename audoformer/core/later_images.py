"""Estimates how a head will do on later images by cross-fitting, which calibrates it and weighs a guide."""

from typing import NamedTuple

import torch
from torch import Tensor

from audoformer.core.evidence import Evidence
from audoformer.core.features import logit_scale, standardised
from audoformer.core.head import HeadPenalty, HeadUpdate, fit_head
from audoformer.core.propagation import Labelling
from audoformer.core.space import Axes, EmbeddingSpace, eigendecomposition

_FOLDS = 5
_ENOUGH_HELD_OUT = 3000


def folds_of(embeddings: Tensor, seed: int) -> list[Tensor]:
    """The rows of each fold. Of a large target, only as many folds as hold a few thousand rows.

    The rows are dealt out along a random direction, so that their own order makes no difference.
    """
    count, width = embeddings.shape
    direction = torch.randn(width, generator=torch.Generator().manual_seed(seed))
    order = (embeddings @ direction.to(embeddings.device)).argsort(stable=True)
    folds = min(_FOLDS, count, 1 + _ENOUGH_HELD_OUT * _FOLDS // count)
    return [order[fold::_FOLDS] for fold in range(folds)]


def weak_penalty(logits: Tensor, sharpness: float) -> HeadPenalty:
    """A fixed penalty that lets a head follow its labels closely."""
    ridge = logits.new_full((logits.shape[1],), 0.01)
    return HeadPenalty(logits.new_tensor(sharpness), ridge, ridge, offset=torch.zeros_like(ridge))


def fit_head_without(
    rows: Tensor, space: EmbeddingSpace, logits: Tensor, targets: Tensor, penalty: HeadPenalty
) -> HeadUpdate:
    """Fit a head to all but `rows`, or to every row if that would leave none."""
    kept = torch.ones(len(logits), dtype=torch.bool, device=logits.device)
    if len(rows) < len(logits):
        kept[rows] = False
    # The fit needs the principal axes of the kept rows, which differ from those of all the rows.
    mean = space.coordinates[kept].mean(dim=0)
    centred = space.coordinates[kept] - mean
    variances, directions = eigendecomposition(centred.T @ centred / len(centred))
    update = fit_head(centred @ directions, variances, logits[kept], targets[kept], penalty)
    return update.on_embeddings(Axes(mean, directions, variances))


def cross_fitted(
    folds: list[Tensor], heads: list[HeadUpdate], space: EmbeddingSpace, logits: Tensor
) -> Tensor:
    """The logits of the folds' rows in turn, each by the head that was fitted without that fold."""
    return torch.cat(
        [head.apply(space.coordinates[rows], logits[rows]) for rows, head in zip(folds, heads, strict=True)]
    )


def calibrating_scale(logits: Tensor, probs: Tensor, weights: Tensor) -> float:
    """The factor on `logits` that makes their mean confidence the accuracy that `probs` expect of them.

    The first column of `weights` says how much each row counts.
    """
    count, classes = logits.shape
    weights = weights[:, 0] / weights.sum().clamp(min=1e-12)
    accuracy = probs.gather(1, logits.argmax(dim=1, keepdim=True))[:, 0] @ weights
    # A few images cannot show that a model is always right, or no better than chance. So one more image is
    # counted, halfway between those two.
    accuracy = (accuracy * count + (1 + 1 / classes) / 2) / (count + 1)

    # Bisect the scale's logarithm, within a factor of 16 of a typical classifier's.
    scale = 2 / float(logit_scale(logits).clamp(min=1e-6))
    factor = 16.0
    for _ in range(14):
        factor **= 0.5
        confidence = (scale * logits).softmax(dim=1).amax(dim=1) @ weights
        scale = scale * factor if confidence < accuracy else scale / factor
    return scale


class GuideHead(NamedTuple):
    """A linear head on the guide, whose logits are added to a share of the adapted model's."""

    directions: Tensor
    """The guide's principal axes, which the head reads."""
    head: HeadUpdate
    model_weight: float

    def combined(self, adapted: Tensor, evidence: Evidence) -> Tensor:
        """The logits of both models together, from the `adapted` model's and the guide's outputs."""
        guide_logits = torch.zeros_like(adapted) if evidence.guide_logits is None else evidence.guide_logits
        coordinates = evidence.spaces[1] @ self.directions.to(adapted.device)
        return self.head.to(adapted.device).apply(coordinates, guide_logits) + self.model_weight * adapted


def fit_guide_head(
    axes: Axes,
    space: EmbeddingSpace,
    guide_logits: Tensor | None,
    labelling: Labelling,
    folds: list[Tensor],
    model_held_out: Tensor,
) -> GuideHead:
    """Fit a head on the guide to the labels, and weigh it against the adapted model on held-out rows.

    `axes` and `space` are the guide's. `model_held_out` are the adapted model's `cross_fitted` logits.
    """
    if guide_logits is None:
        guide_logits = torch.zeros_like(labelling.probs)
    logits = standardised(guide_logits)
    targets = labelling.probs * labelling.known
    # The head starts from the guide's own answers, the more so the more the labels agree with them.
    own_answers = (logits - logits.mean(dim=0)).argmax(dim=1, keepdim=True)
    agreement = float(labelling.probs.gather(1, own_answers).mean())
    penalty = weak_penalty(logits, sharpness=0.01 + 4 * agreement**2)

    held_out = torch.cat(folds)
    heads = [fit_head_without(rows, space, logits, targets, penalty) for rows in folds]
    guide_held_out = cross_fitted(folds, heads, space, logits)
    model_share = _best_model_share(guide_held_out, model_held_out, targets[held_out])
    guide_weight = (1 - model_share) / float(logit_scale(guide_held_out))
    model_weight = model_share / float(logit_scale(model_held_out))
    combined = guide_weight * guide_held_out + model_weight * model_held_out
    scale = calibrating_scale(combined, labelling.probs[held_out], labelling.known[held_out])

    # The final head reads coordinates that are not centred, and logits that are not standardised.
    head = fit_head(space.coordinates, space.variances, logits, targets, penalty)
    bias = head.bias - axes.mean @ axes.directions @ head.weight
    unit = float(logit_scale(guide_logits)) if logits.any() else 1.0
    head = HeadUpdate(unit * head.weight, unit * bias, scale * guide_weight / unit)
    return GuideHead(axes.directions, head, scale * model_weight)


def _best_model_share(guide_logits: Tensor, model_logits: Tensor, targets: Tensor) -> float:
    """The model's share, from 0 to 0.9, in the mix of the two models' logits that best matches `targets`."""

    def soft_accuracy(share: float) -> float:
        mixed = standardised(guide_logits).lerp(standardised(model_logits), share)
        return float(((8 * mixed).softmax(dim=1) * targets).sum())

    return max((tenths / 10 for tenths in range(10)), key=soft_accuracy)
