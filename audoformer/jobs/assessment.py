"""What an adaptation says of the model that it hands back: a verdict, and the accuracy to expect."""

from typing import NamedTuple

import torch
from torch import Tensor

from audoformer.core import accuracy
from audoformer.core.adapter import Adapter, fit_of
from audoformer.core.evidence import Evidence
from audoformer.core.verdict import GOOD, Estimate, Verdict, verdict_between, verdict_on_no_change
from audoformer.jobs.job import Job
from audoformer.jobs.repair import Repair
from audoformer.jobs.result import Result
from audoformer.models.network import AudoFormer
from audoformer.models.normalisation import copy_statistics
from audoformer.settings import is_guarded

_LOW_ACCURACY = 0.7
_SHIFT_THAT_CAN_BLIND = 0.1  # changes of camera give from 0.1 to 5, and unchanged images about 0.02


class Assessment(NamedTuple):
    verdict: Verdict
    estimate: Estimate
    warning: str | None
    """What to say before all else, where the model may not be good enough to use."""


def assess(job: Job, model: AudoFormer, result: Result) -> Assessment:
    """Judge `model`, which is the one to hand back.

    Each model is scored against pseudo-labels from its own embeddings, so neither one's pass for the truth.
    """
    fit = fit_of(result.adapter)
    after = result.adapted.outputs
    original = result.evidence._replace(embeddings=result.original.embeddings, logits=result.original.logits)
    shares = None if job.settings.class_shares == "auto" else fit.sample.inputs.prior
    old, new = original.logits.argmax(dim=1), after.logits.argmax(dim=1)

    if not is_guarded(job.settings):
        # The method trained as it was told, and `fit` is that of the original model.
        belief = _own_belief(
            result.adapter, original._replace(embeddings=after.embeddings, logits=after.logits)
        )
        estimate = accuracy.estimate_accuracy(belief, after.logits, shares)
        # The original with a fitted head may be a good model, and then it limits how good this one can be.
        by_head = fit.head.apply(result.evidence.embeddings, result.evidence.logits)
        with_head = accuracy.estimate_accuracy(accuracy.belief_on_later_images(fit, by_head), by_head, shares)
        estimate = accuracy.bounded_by(
            with_head, float((by_head.argmax(dim=1) != new).float().mean()), estimate
        )
        before = accuracy.estimate_accuracy(accuracy.belief_in(fit, original.logits), original.logits, shares)
        verdict = verdict_between(before, estimate, old, new)
    else:
        belief = accuracy.belief_on_later_images(fit, after.logits)
        estimate = accuracy.estimate_accuracy(belief, after.logits, shares, _can_see(result.repair))
        verdict = result.adapted.verdict
        if result.repair.kept != "original":
            before = accuracy.estimate_accuracy(
                _own_belief(result.adapter, original), original.logits, shares
            )
            verdict = verdict_between(before, estimate, old, new)

    verdict = verdict.rejecting(float((fit.labels < 0).float().mean()))
    if verdict.verdict == GOOD and torch.equal(old, new):
        verdict = verdict_on_no_change()
    # A backbone that was trained on the labelled images knows them, so they cannot test it.
    if result.kept != "fine-tuned":
        estimate = accuracy.corrected_by_labels(estimate, belief, result.adapter, result.evidence)
    return Assessment(verdict, estimate, _warning(job, model, estimate, after.logits))


def _own_belief(adapter: Adapter, evidence: Evidence) -> float:
    """The belief in a model's predictions, by a new labelling of its own outputs."""
    evidence = evidence.rows(accuracy.bounded_rows(evidence))
    return accuracy.belief_in(accuracy.fit_again(adapter, evidence), evidence.logits)


def _can_see(repair: Repair) -> bool:
    """Whether the images are known to fit the model's normalisation statistics."""
    return repair.kept == "renormalised" or (
        repair.shift is not None and repair.shift < _SHIFT_THAT_CAN_BLIND
    )


def _warning(job: Job, model: AudoFormer, estimate: Estimate, logits: Tensor) -> str | None:
    if estimate.may_be_blind:
        counts = logits.argmax(dim=1).bincount()
        share = float(counts.max() / counts.sum())
        return (
            f"The model gives {share:.0%} of the images one class, '{model.classes[int(counts.argmax())]}'. "
            "Unless they really are of that class, it cannot see what is in them. Look at some of them, and "
            "check the camera and the preprocessing."
        )
    if estimate.accuracy >= _LOW_ACCURACY:
        return None
    if not is_guarded(job.settings):
        step = "The default method with thirty labels would help most: label images with `review`."
    elif not job.settings.repairs and copy_statistics(model.backbone):
        step = "Adapt with no --epochs, so that the run may repair the model's features."
    elif job.settings.labels is None:
        step = "Thirty labels would help most: label images with `review`, and adapt again with --labels."
    elif job.settings.guide is None:
        step = "More labels would help, and so would a --guide."
    else:
        step = "More labels would help most."
    return f"The model is likely to get about {1 - estimate.accuracy:.0%} of such images wrong. {step}"
