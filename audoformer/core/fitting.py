"""From the evidence to labels, a head and a verdict. Read this file first.

1. `sample` builds a neighbour graph for each encoder, and `propagation` labels the images on those graphs.
2. `head` fits a change to the model's head to those labels.
3. `judge` forecasts the gain and the risk of that change, and as much of it is taken as is worth its risk.
4. Heads that are fitted without some of the images show how later images will fare, and set the confidence.

A large target goes through these steps as a random sample. The fitted heads label its other images.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from audoformer.core.evidence import NO_LABEL, NONE_OF_THE_CLASSES, Evidence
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
from audoformer.core.sample import Options, Sample, labelled_samples
from audoformer.core.unknown import THRESHOLD, Detector, fit_detector, unknown_scores
from audoformer.core.verdict import (
    GOOD,
    LARGE_RISK,
    SMALL_RISK,
    UNVERIFIED,
    Verdict,
    verdict_on,
    verdict_on_renamed_groups,
)

STEPS = (1.0, 0.6, 0.3)
"""The shares of the head's change that are tried."""
_LEAST_GAIN = 0.5  # points
_PRICE_OF_RISK = 10.0  # the points of expected gain that a certain loss would cost
_LARGE_CHANGE = 0.15  # a share of the predictions; a smaller change cannot lose more than that
_CHANGE_PER_COHERENCE = 4.0  # the suite's changes that gain need up to 2.7


class Holdout(NamedTuple):
    agreement: float
    """The percent of the images to which the head, fitted without them, gives their label."""
    rows: Tensor
    """A fifth of the images, none with a true label, on which any further training can be judged."""
    head: HeadUpdate
    """Fitted without those rows."""
    expected_accuracy: float = math.nan  # `pickle` rebuilds the holdouts of release 0.2.0 without it
    """From 0 to 1: how likely the labelling finds the class that the head, fitted without an image, gives."""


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
    """The likeliest class, or -1 for an image that is taken to be of no class."""
    holdout: Holdout


@dataclass
class _Proposal:
    """A change to the head, on the sample's principal axes and standardised logits, and its verdict."""

    sample: Sample
    step: float
    """The share of the fitted change that is taken, which may be 0."""
    change: HeadUpdate
    fold_changes: list[HeadUpdate]
    """The same change, fitted without each fold in turn."""
    verdict: Verdict

    def predictions(self) -> Tensor:
        inputs = self.sample.inputs
        return self.change.apply(inputs.spaces[0].coordinates, inputs.logits).argmax(dim=1)

    def labels_matched(self) -> int:
        return int((self.predictions() == self.sample.evidence.labels).sum())


def fit(memory: Memory, options: Options) -> Fit:
    sample, label_free_sample = labelled_samples(memory, options)
    folds = folds_of(sample.evidence.embeddings, options.seed)
    has_evidence = label_free_sample is not None or len(sample.axes) > 1 or options.prior is not None
    proposal = _propose(sample, folds, has_evidence)
    if label_free_sample is not None and proposal.step < 1:
        # Labels that are no random sample can make the judge hold back a good change. They must never lead
        # to a head that matches fewer of them than the head that was fitted without them.
        proposal = max(
            proposal, _propose(label_free_sample, folds, has_evidence), key=_Proposal.labels_matched
        )
    sample = proposal.sample
    space, nodes, labelling = sample.inputs.spaces[0], sample.evidence, sample.labelling

    held_out = torch.cat(folds)
    held_out_logits = cross_fitted(folds, proposal.fold_changes, space, sample.inputs.logits)
    scale = calibrating_scale(held_out_logits, labelling.probs[held_out], labelling.known[held_out])
    head = _as_model_update(proposal.change, scale, proposal)
    guide_head = None
    if len(sample.axes) > 1:
        guide_space = sample.inputs.spaces[1]
        guide_head = fit_guide_head(
            sample.axes[1], guide_space, nodes.guide_logits, labelling, folds, scale * held_out_logits
        )

    node_scores = unknown_scores(labelling, sample.inputs.spaces, nodes.labels, options.unknown)
    exemplars = held_out[:: math.ceil(len(held_out) / capacity(nodes.logits.shape[1]))]
    exemplar_logits = head.apply(nodes.embeddings[exemplars], nodes.logits[exemplars])
    detector = fit_detector(nodes.embeddings[exemplars], exemplar_logits, node_scores[exemplars])

    probs = _probabilities(memory.evidence, proposal, head, guide_head)
    scores = _unknown_scores_of_rows(memory.evidence, sample, node_scores, head, detector)
    labels = probs.argmax(dim=1)
    if options.unknown:
        labels[scores > THRESHOLD] = -1

    held_out_classes = torch.full_like(nodes.labels, -1)
    held_out_classes[held_out] = held_out_logits.argmax(dim=1)
    is_unlabelled = memory.evidence.labels[sample.rows] == NO_LABEL
    holdout = Holdout(
        agreement=_agreement(held_out_classes[sample.nodes], labels[sample.rows]),
        rows=sample.rows[torch.isin(sample.nodes, folds[0]) & is_unlabelled],
        head=_as_model_update(proposal.fold_changes[0], scale, proposal),
        expected_accuracy=_expected_accuracy(sample, held_out, held_out_classes[held_out]),
    )
    verdict = _checked_verdict(proposal, held_out_classes).rejecting(float((labels < 0).float().mean()))
    return Fit(sample, head, verdict, guide_head, detector, probs, scores, labels, holdout)


def _propose(sample: Sample, folds: list[Tensor], has_evidence: bool) -> _Proposal:
    """Fit the head to the sample's labelling, and take as much of the change as is worth its risk.

    `has_evidence` says that the user gave labels, a guide or class shares.
    """
    space, logits = sample.inputs.spaces[0], sample.inputs.logits
    targets, penalty = sample.labelling.targets, sample.labelling.penalty
    whole = fit_head(space.coordinates, space.variances, logits, targets, penalty)
    fold_wholes = [fit_head_without(fold, space, logits, targets, penalty) for fold in folds]

    forecasts = {}
    for step in STEPS:
        forecast = sample.forecast(whole.times(step).apply(space.coordinates, logits))
        held_out_logits = cross_fitted(folds, [one.times(step) for one in fold_wholes], space, logits)
        forecasts[step] = _with_gain_on_labels(forecast, sample, torch.cat(folds), held_out_logits)
    step = chosen_step(forecasts)
    verdict = verdict_on(forecasts[step or STEPS[0]], taken=step > 0)
    # A part of such a change does the same to fewer groups, so the whole one is tested.
    if step and not has_evidence and _renames_groups(sample, whole.apply(space.coordinates, logits)):
        step = 0.0
        verdict = verdict_on_renamed_groups()

    # A class whose stated share is 0 is given up even if no other change is taken.
    given_up = torch.zeros_like(whole.bias)
    if not verdict.is_harmful:
        given_up[sample.inputs.prior == 0] = EXCLUDED
    if step == 0 and given_up.any():
        verdict = Verdict(
            UNVERIFIED,
            ["Classes with a stated share of 0 are no longer predicted. No other change was worth its risk."],
            "Use the adapted model if those classes will not come again.",
        )

    def as_taken(change: HeadUpdate) -> HeadUpdate:
        return HeadUpdate(step * change.weight, step * change.bias + given_up)

    return _Proposal(sample, step, as_taken(whole), [as_taken(one) for one in fold_wholes], verdict)


def _renames_groups(sample: Sample, logits: Tensor) -> bool:
    """Whether far more predictions change than the neighbour graph gives a reason for.

    The graph shows a mistake as a prediction that differs from its neighbours'. A much larger change that
    leaves them no more alike gives whole groups another class. On a large target, the labelling does that to
    a common class that has several kinds, and the judge does not see the harm.
    """
    space = sample.inputs.spaces[0]
    old, new = sample.inputs.logits.argmax(dim=1), logits.argmax(dim=1)
    before, after = float(space.coherence(old)), float(space.coherence(new))
    explained = 1 - before + _CHANGE_PER_COHERENCE * max(after - before, 0)
    return float((old != new).float().mean()) > max(explained, _LARGE_CHANGE)


def _with_gain_on_labels(forecast: Forecast, sample: Sample, nodes: Tensor, logits: Tensor) -> Forecast:
    """Raise the forecast's gain by the cross-validated gain on the labelled images, which it leaves out.

    That matters if the labelled images are the very ones that change. `logits` are those of `nodes`, by
    heads that were fitted without them.
    """
    labels = sample.inputs.labels[nodes]
    right_before = (sample.inputs.logits[nodes].argmax(dim=1) == labels).float().mean()
    right_after = (logits.argmax(dim=1) == labels).float().mean()
    unlabelled_share = (labels < 0).float().mean()
    gain_on_all = float(unlabelled_share * forecast.gain + 100 * (right_after - right_before))
    # It is never lowered, since the judge has already weighed any labels that speak against the change.
    return forecast._replace(gain=max(forecast.gain, gain_on_all))


def chosen_step(forecasts: dict[float, Forecast]) -> float:
    """The whole change if its risk is small; else the share whose gain most outweighs its risk, or 0."""
    if forecasts[1.0].risk <= SMALL_RISK and forecasts[1.0].gain > _LEAST_GAIN:
        return 1.0
    worth = {0.0: 0.0}
    for step, forecast in forecasts.items():
        if forecast.risk <= LARGE_RISK:
            # The more predictions change, the larger a loss can be.
            exposure = forecast.risk + max(forecast.risk - SMALL_RISK, 0) * forecast.changed
            worth[step] = forecast.gain - _PRICE_OF_RISK * exposure
    return max(worth, key=lambda step: worth[step])


def _checked_verdict(proposal: _Proposal, held_out_classes: Tensor) -> Verdict:
    """The judge's verdict, but "unverified" for a large change that neither labels nor guide bear out.

    `held_out_classes` are the nodes' cross-validated predictions, and -1 for nodes that were in no fold.
    """
    nodes = proposal.sample.evidence
    before, after = nodes.logits.argmax(dim=1), proposal.predictions()
    changed = float(((before != after) & (nodes.labels == NO_LABEL)).float().mean())
    if proposal.verdict.verdict != GOOD or changed <= _LARGE_CHANGE:
        return proposal.verdict

    checks = {}
    if (nodes.labels >= 0).any():
        usable = (nodes.labels >= 0) & (held_out_classes >= 0)
        favoured = _favours(nodes.labels[usable], held_out_classes[usable], before[usable])
        # Labels on the original's mistakes alone would favour any change, since they can show no loss.
        checks["the given labels"] = favoured and bool((before == nodes.labels).any())
    if nodes.guide_logits is not None:
        checks["the guide's own answers"] = _favours(nodes.guide_logits.argmax(dim=1), after, before)
    if not checks or any(checks.values()):
        return proposal.verdict
    sources = " and ".join(checks)
    reason = f"At least {changed:.0%} of the predictions change, and {sources} do not clearly bear that out."
    next_step = "Before you use the adapted model, label some images with `review`."
    return Verdict(UNVERIFIED, [*proposal.verdict.reasons, reason], next_step)


def _favours(reference: Tensor, new: Tensor, old: Tensor) -> bool:
    """Whether `new` matches `reference` more often than `old`, by over a standard error (a sign test)."""
    wins = int(((new == reference) & (old != reference)).sum())
    losses = int(((old == reference) & (new != reference)).sum())
    return wins - losses > math.sqrt(wins + losses)


def _as_model_update(change: HeadUpdate, scale: float, proposal: _Proposal) -> HeadUpdate:
    """Restate a `change` for the model's own embeddings and logits, with the calibrating `scale`."""
    unit = logit_scale(proposal.sample.evidence.logits)
    if proposal.verdict.is_harmful:  # the model stays exactly as it is, confidence included
        scale = float(unit)
    return change._replace(scale=scale).on_embeddings(proposal.sample.axes[0], unit)


def _probabilities(
    evidence: Evidence, proposal: _Proposal, head: HeadUpdate, guide_head: GuideHead | None
) -> Tensor:
    """Every row's class probabilities: by the labelling for the sample, and by the heads for the rest."""
    probs = torch.empty_like(evidence.logits)
    for rows, tile in evidence.tiles():
        logits = head.apply(tile.embeddings, tile.logits)
        if guide_head:
            logits = guide_head.combined(logits, tile)
        probs[rows] = with_true_labels(logits.softmax(dim=1), tile.labels)

    # With no other evidence, a labelling that was too risky for the head is too risky to hand out.
    sample = proposal.sample
    if proposal.step or guide_head or (sample.inputs.labels >= 0).any():
        # A little of the heads' answer ranks the classes that the labelling left at 0.
        mixed = sample.labelling.probs[sample.nodes].lerp_(probs[sample.rows], 0.01)
        probs[sample.rows] = with_true_labels(mixed, evidence.labels[sample.rows])
    return probs


def _unknown_scores_of_rows(
    evidence: Evidence, sample: Sample, node_scores: Tensor, head: HeadUpdate, detector: Detector
) -> Tensor:
    """Every row's unknown score: its node's for the sample, and the detector's for the rest."""
    scores = evidence.logits.new_zeros(len(evidence.logits))
    if len(sample.rows) < len(scores):
        for rows, tile in evidence.tiles():
            scores[rows] = detector.scores(tile.embeddings, head.apply(tile.embeddings, tile.logits))
    scores[sample.rows] = node_scores[sample.nodes]
    scores[evidence.labels >= 0] = 0.0
    scores[evidence.labels == NONE_OF_THE_CLASSES] = 1.0
    return scores


def _agreement(predicted: Tensor, labels: Tensor) -> float:
    """The percent of the rows on which the two agree, among those to which both give a class."""
    comparable = (predicted >= 0) & (labels >= 0)
    return 100 * int((predicted == labels)[comparable].sum()) / max(int(comparable.sum()), 1)


def _expected_accuracy(sample: Sample, nodes: Tensor, predicted: Tensor) -> float:
    """The labelling's mean probability for the classes that are `predicted` for the `nodes`.

    Nodes with a true label may be no random sample, so they count only if there are no others.
    """
    beliefs = sample.labelling.probs[nodes, predicted]
    weights = sample.labelling.known[nodes, 0]
    is_unlabelled = sample.evidence.labels[nodes] == NO_LABEL
    if is_unlabelled.any():
        weights = weights * is_unlabelled
    return float(beliefs @ weights / weights.sum().clamp(min=1e-12))
