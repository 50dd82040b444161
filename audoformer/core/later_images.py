"""How a head will do on later images: cross-fitting, calibration, and stacking with a guide."""

from typing import NamedTuple

import torch
from torch import Tensor

from audoformer.core.evidence import Evidence
from audoformer.core.features import logit_scale, standardised
from audoformer.core.head import HeadPenalty, HeadUpdate, fit_head
from audoformer.core.propagation import Labelling
from audoformer.core.space import Axes, EmbeddingSpace, eigendecomposition

_FOLDS = 5
_ENOUGH = 3000  # held-out rows, after which the other folds are left out


def folds_of(embeddings: Tensor, seed: int) -> list[Tensor]:
    """The rows are dealt out along a random direction, so that their own order makes no difference."""
    direction = torch.randn(embeddings.shape[1], generator=torch.Generator().manual_seed(seed))
    order, count = (embeddings @ direction.to(embeddings.device)).argsort(stable=True), len(embeddings)
    return [order[fold::_FOLDS] for fold in range(min(_FOLDS, count, 1 + _ENOUGH * _FOLDS // count))]


def weak_penalty(logits: Tensor, sharpness: float) -> HeadPenalty:
    ridge = logits.new_full((logits.shape[1],), 0.01)
    return HeadPenalty(logits.new_tensor(sharpness), ridge, ridge, torch.zeros_like(ridge))


def fit_head_without(
    rows: Tensor, space: EmbeddingSpace, logits: Tensor, targets: Tensor, penalty: HeadPenalty
) -> HeadUpdate:
    """The axes are found again too: whitened with the held-out rows, the others would say nothing of them."""
    kept = torch.ones_like(logits[:, 0], dtype=torch.bool).index_fill(0, rows, len(rows) == len(logits))
    mean = space.coordinates[kept].mean(dim=0)
    centred = space.coordinates[kept] - mean
    variances, axes = eigendecomposition(centred.T @ centred / len(centred))
    weight, bias, _ = fit_head(centred @ axes, variances, logits[kept], targets[kept], penalty)
    return HeadUpdate(axes @ weight, bias - mean @ axes @ weight)


def cross_fitted(
    folds: list[Tensor], heads: list[HeadUpdate], space: EmbeddingSpace, logits: Tensor
) -> Tensor:
    """Each fold's logits, by the head that was fitted without it."""
    return torch.cat(
        [head.apply(space.coordinates[rows], logits[rows]) for rows, head in zip(folds, heads, strict=True)]
    )


def calibrating_scale(logits: Tensor, probs: Tensor, weights: Tensor) -> float:
    """The factor that makes the logits' mean confidence the accuracy that `probs` expect of them."""
    weights = weights[:, 0] / weights.sum().clamp(min=1e-12)
    expected = probs.gather(1, logits.argmax(dim=1, keepdim=True))[:, 0] @ weights
    # A few images cannot show that a model is nearly always right, or no better than chance.
    expected = (expected * len(logits) + (1 + 1 / logits.shape[1]) / 2) / (len(logits) + 1)
    scale, factor = 2 / float(logit_scale(logits).clamp(min=1e-6)), 16.0
    for _ in range(14):  # bisection of its logarithm
        factor **= 0.5
        scale *= factor if (scale * logits).softmax(dim=1).amax(dim=1) @ weights < expected else 1 / factor
    return scale


class GuideHead(NamedTuple):
    """A linear head on the guide, whose logits are added to a share of the adapted model's."""

    directions: Tensor
    """The guide's principal axes, which the head reads."""
    head: HeadUpdate
    model_weight: float

    def combined(self, adapted: Tensor, evidence: Evidence) -> Tensor:
        named = torch.zeros_like(adapted) if evidence.guide_logits is None else evidence.guide_logits
        coordinates = evidence.spaces[1] @ self.directions.to(adapted.device)
        return self.head.to(adapted.device).apply(coordinates, named) + self.model_weight * adapted


def fit_guide_head(
    axes: Axes,
    space: EmbeddingSpace,
    named: Tensor | None,
    labelling: Labelling,
    folds: list[Tensor],
    model: Tensor,
) -> GuideHead:
    """`named` are the guide's logits, and `model` the adapted model's for the `folds`, cross-fitted."""
    probs, known = labelling.probs, labelling.known
    named = torch.zeros_like(probs) if named is None else named
    logits, held = standardised(named), torch.cat(folds)
    # The guide's own answers anchor its head as far as the labelling bears them out.
    borne_out = probs.gather(1, (logits - logits.mean(dim=0)).argmax(dim=1, keepdim=True)).mean()
    inputs = space, logits, probs * known, weak_penalty(logits, 0.01 + 4 * float(borne_out) ** 2)
    guide = cross_fitted(folds, [fit_head_without(rows, *inputs) for rows in folds], space, logits)

    def expected_accuracy(share: float) -> float:
        mixed = standardised(guide).lerp(standardised(model), share)
        return float(((8 * mixed).softmax(dim=1) * probs[held] * known[held]).sum())

    share = max((step / 10 for step in range(10)), key=expected_accuracy)
    weights = (1 - share) / float(logit_scale(guide)), share / float(logit_scale(model))
    scale = calibrating_scale(weights[0] * guide + weights[1] * model, probs[held], known[held])
    head, unit = fit_head_without(held[:0], *inputs), float(logit_scale(named)) if logits.any() else 1.0
    bias = head.bias - axes.mean @ axes.directions @ head.weight
    head = HeadUpdate(head.weight, bias, scale * weights[0] / unit).times(unit)
    return GuideHead(axes.directions, head, scale * weights[1])
