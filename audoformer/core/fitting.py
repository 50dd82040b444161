"""From the evidence to labels, a head and a verdict. Read this first.

1. In `sample`, each encoder's embeddings give a neighbour graph, in which near copies count once.
2. `propagation` labels the images, and `head` fits a change to the model's head to those labels.
3. `judge` says how much of that change is worth its risk, which may be none.
4. Heads that are fitted without some images show how later images will fare, and set the confidence.

A large target goes through these steps as a random sample. The fitted heads label its other images.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from audoformer.core.evidence import Evidence
from audoformer.core.features import EXCLUDED, logit_scale, with_true_labels
from audoformer.core.head import HeadUpdate, fit_head
from audoformer.core.judge import Forecast
from audoformer.core.later_images import (
    GuideHead,
    calibrating_scale,
    cross_fitted,
    fit_guide_head,
    fit_head_without,
    folds_of,
)
from audoformer.core.memory import Memory, capacity
from audoformer.core.sample import Options, Sample, labelled_sample
from audoformer.core.unknown import THRESHOLD, Detector, fit_detector, unknown_scores
from audoformer.core.verdict import LARGE_RISK, SMALL_RISK, Verdict, verdict_on
from audoformer.core.weights import load_networks

STEPS = (1.0, 0.6, 0.3)
"""The shares of the head's change that are tried."""
_LEAST_GAIN, _PRICE = 0.5, 10.0  # in points of expected gain


class Holdout(NamedTuple):
    agreement: float
    """The percent of the images to which the head, fitted without them, gives their label."""
    rows: Tensor
    """A fifth of the images, none with a true label, on which any further training can be judged."""
    head: HeadUpdate
    """Fitted without those."""


class Fit(NamedTuple):
    sample: Sample
    head: HeadUpdate
    verdict: Verdict
    guide_head: GuideHead | None
    detector: Detector
    probs: Tensor
    """[N, classes], from all the evidence."""
    unknown_scores: Tensor
    labels: Tensor
    holdout: Holdout


def fit(memory: Memory, options: Options) -> Fit:
    sample = labelled_sample(memory, options)
    inputs, labelling, nodes = sample.inputs, sample.labelling, sample.evidence
    space, unit, device = inputs.spaces[0], logit_scale(nodes.logits), sample.rows.device

    change = fit_head(space.coordinates, space.variances, inputs.logits, labelling.targets, labelling.penalty)
    judge = load_networks(device).judge
    forecasts = {
        step: judge.forecast(inputs, labelling, change.times(step).apply(space.coordinates, inputs.logits))
        for step in STEPS
    }
    step = chosen_step(forecasts)
    verdict = verdict_on(forecasts[step or STEPS[0]], taken=step > 0)

    def as_taken(whole: HeadUpdate) -> HeadUpdate:
        given_up = (inputs.prior == 0) & (not verdict.is_harmful)
        return HeadUpdate(step * whole.weight, step * whole.bias + EXCLUDED * given_up)

    folds = folds_of(nodes.embeddings, options.seed)
    to_labels = space, inputs.logits, labelling.targets, labelling.penalty
    heads = [as_taken(fit_head_without(fold, *to_labels)) for fold in folds]
    held, unseen = torch.cat(folds), cross_fitted(folds, heads, space, inputs.logits)
    scale = calibrating_scale(unseen, labelling.probs[held], labelling.known[held])
    head, head_without = (
        part._replace(scale=float(unit) if verdict.is_harmful else scale).on_embeddings(sample.axes[0], unit)
        for part in (as_taken(change), heads[0])
    )
    guide_head = None
    if len(inputs.spaces) > 1:
        guide = sample.axes[1], inputs.spaces[1], nodes.guide_logits
        guide_head = fit_guide_head(*guide, labelling, folds, scale * unseen)

    scores = unknown_scores(labelling.unknown[-1]).where(nodes.labels < 0, 0.0)
    some = held[:: math.ceil(len(held) / capacity(len(inputs.prior)))]
    detector = fit_detector(
        nodes.embeddings[some], head.apply(nodes.embeddings[some], nodes.logits[some]), scores[some]
    )

    rows, given = sample.rows, memory.evidence.labels[sample.rows]
    probs, row_scores = _by_the_heads(memory.evidence, head, guide_head, detector, len(rows))
    row_scores[rows] = scores[sample.nodes]
    # With no other evidence, labels that were too risky for the head are too risky to hand out.
    if step or guide_head or (given >= 0).any():
        probs[rows] = with_true_labels(labelling.probs[sample.nodes].lerp_(probs[rows], 0.01), given)
    labels = probs.argmax(dim=1).where((row_scores <= THRESHOLD) | (not options.unknown), -1)

    predicted = torch.full_like(nodes.labels, -1).index_copy(0, held, unseen.argmax(dim=1))[sample.nodes]
    agrees = (predicted == labels[rows])[(predicted >= 0) & (labels[rows] >= 0)]
    holdout = Holdout(
        100 * int(agrees.sum()) / max(len(agrees), 1),
        rows[torch.isin(sample.nodes, folds[0]) & (given < 0)],
        head_without,
    )
    verdict = verdict.rejecting(float((labels < 0).float().mean()))
    return Fit(sample, head, verdict, guide_head, detector, probs, row_scores, labels, holdout)


def chosen_step(forecasts: dict[float, Forecast]) -> float:
    """The whole change if its risk is small; else the share whose gain most outweighs its risk, or none."""
    if forecasts[1.0].risk <= SMALL_RISK and forecasts[1.0].gain > _LEAST_GAIN:
        return 1.0
    # The more predictions change, the larger a loss can be.
    worth = {0.0: 0.0} | {
        step: gain - _PRICE * (risk + max(risk - SMALL_RISK, 0) * changed)
        for step, (risk, gain, changed) in forecasts.items()
        if risk <= LARGE_RISK
    }
    return max(worth, key=worth.__getitem__)


def _by_the_heads(
    evidence: Evidence, head: HeadUpdate, guide_head: GuideHead | None, detector: Detector, sampled: int
) -> tuple[Tensor, Tensor]:
    """Every row's probabilities and, if the sample left any out, unknown scores."""
    probs, scores = torch.empty_like(evidence.logits), evidence.logits.new_zeros(len(evidence.logits))
    for rows, tile in evidence.tiles():
        adapted = head.apply(tile.embeddings, tile.logits)
        combined = guide_head.combined(adapted, tile) if guide_head else adapted
        probs[rows] = with_true_labels(combined.softmax(dim=1), tile.labels)
        if sampled < len(probs):
            scores[rows] = detector.scores(tile.embeddings, adapted).where(tile.labels < 0, 0.0)
    return probs, scores
