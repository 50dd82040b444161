"""What an adaptation says of the model that it hands back: a verdict, and the accuracy to expect."""

from typing import NamedTuple

import torch
from torch import Tensor

from audoformer.core import accuracy
from audoformer.core.accuracy import Estimate
from audoformer.core.adapter import Adapter, fit_of
from audoformer.core.evidence import Evidence
from audoformer.core.verdict import GOOD, Verdict, verdict_between, verdict_on_no_change
from audoformer.jobs.job import Job
from audoformer.jobs.result import Result
from audoformer.models.network import AudoFormer
from audoformer.settings import is_guarded

_LOW_ACCURACY = 0.7


class Assessment(NamedTuple):
    verdict: Verdict
    estimate: Estimate
    warning: str | None
    """What to say before all else, where the model may not be good enough to use."""


def assess(job: Job, model: AudoFormer, result: Result) -> Assessment:
    """Judge `model`, which is the one to hand back."""
    adapter, after = result.adapter, result.adapted.outputs
    fit = fit_of(adapter)
    original = result.evidence._replace(embeddings=result.original.embeddings, logits=result.original.logits)
    was_repaired = result.repair.kept != "original"
    shares = None if job.settings.class_shares == "auto" else fit.sample.inputs.prior
    # Each model is judged by a labelling of its own embeddings, so neither one's are taken for the truth.
    if is_guarded(job.settings):
        belief = accuracy.belief_on_later_images(fit, after.logits)
    else:
        final = original._replace(embeddings=after.embeddings, logits=after.logits)
        belief = _own_belief(adapter, final)
    estimate = accuracy.estimate_accuracy(belief, after.logits, shares)

    verdict = result.adapted.verdict
    predictions = original.logits.argmax(dim=1), after.logits.argmax(dim=1)
    if was_repaired or not is_guarded(job.settings):
        if was_repaired:
            first_belief = _own_belief(adapter, original)
        else:
            first_belief = accuracy.belief_in(fit, original.logits)
        first = accuracy.estimate_accuracy(first_belief, original.logits, shares)
        verdict = verdict_between(estimate.accuracy - first.accuracy, *predictions, estimate.may_be_blind)
        verdict = verdict.rejecting(float((fit.labels < 0).float().mean()))
    if verdict.verdict == GOOD and torch.equal(*predictions):
        verdict = verdict_on_no_change()

    # A backbone that was trained on the labelled images knows them, so they cannot test it.
    if result.kept != "fine-tuned":
        estimate = accuracy.corrected_by_labels(estimate, belief, adapter, result.evidence)
    return Assessment(verdict, estimate, _warning(job, model, estimate, after.logits))


def _own_belief(adapter: Adapter, evidence: Evidence) -> float:
    """The belief in a model's predictions, by a new labelling of its own outputs."""
    evidence = evidence.rows(accuracy.bounded_rows(evidence))
    return accuracy.belief_in(accuracy.fit_again(adapter, evidence), evidence.logits)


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
    if is_guarded(job.settings) and not job.settings.epochs and not job.settings.repairs:
        step = "Adapt without --epochs 0, so that the run may repair the model's features."
    elif job.settings.labels is None:
        step = "Thirty labels would help most: label images with `review`, and adapt again with --labels."
    elif job.settings.guide is None:
        step = "More labels would help, and so would a --guide."
    else:
        step = "More labels would help most."
    return f"The model is likely to get about {1 - estimate.accuracy:.0%} of such images wrong. {step}"
