"""What an adaptation says of the model that it hands back: a verdict, and the accuracy to expect."""

from typing import NamedTuple

import torch
from torch import Tensor

from audoformer.core import accuracy
from audoformer.core.fitting import Fit
from audoformer.core.outputs import Outputs
from audoformer.core.verdict import GOOD, Estimate, Verdict, verdict_between, verdict_on_no_change
from audoformer.jobs.arguments import Data
from audoformer.jobs.job import Job
from audoformer.jobs.next_commands import start_afresh_command
from audoformer.jobs.repair import Repair
from audoformer.jobs.result import Features, Result
from audoformer.models.network import AudoFormer
from audoformer.models.normalisation import has_statistics
from audoformer.settings import is_guarded

_LOW_ACCURACY = 0.7
_CLEAR_GAIN = 3.0  # points
_SHIFT_THAT_CAN_BLIND = 0.1  # changes of camera give from 0.1 to 5, and unchanged images about 0.02


class Assessment(NamedTuple):
    verdict: Verdict
    estimate: Estimate
    warning: str | None
    """What to say before all else, where the model may not be good enough to use."""
    untried: list[str]
    """Sentences on the gains that the run left untried, or held back."""


def assess(job: Job, model: AudoFormer, result: Result, data: Data) -> Assessment:
    """Judge `model`, which is the one to hand back.

    Each model is scored against pseudo-labels from its own embeddings, so neither one's pass for the truth.
    """
    fit = result.repaired.fit
    logits = result.adapted.outputs.logits
    old = result.original.outputs.logits.argmax(dim=1)
    new = result.adapted_beside_original.logits.argmax(dim=1)
    if is_guarded(job.settings):
        estimate = _estimate_after_repair(job, result.original, result.repair, result.repaired, logits)
    else:
        estimate = _estimate_after_any_method(job, result.original, result.adapted.outputs)

    # The judge of the head knows only the features that the head was fitted to.
    verdict = result.adapted.verdict
    if verdict is None or result.repair.kept != "original":
        verdict = verdict_between(_estimate_of_original(job, result.original), estimate, old, new)
    verdict = verdict.rejecting(float((fit.labels < 0).float().mean()))
    if verdict.verdict == GOOD and torch.equal(old, new):
        verdict = verdict_on_no_change()
    verdict = verdict._replace(reasons=[*verdict.reasons, *result.adapted.notes])

    # A backbone that was trained on the labelled images knows them, so they cannot test it.
    if result.kept != "fine-tuned":
        belief = accuracy.belief_on_later_images(fit, logits)
        estimate = accuracy.corrected_by_labels(
            estimate, belief, result.repaired.adapter, result.repaired.evidence
        )
    untried = [*result.repair.untried, *_held_back_by_the_chain(model, result, estimate, data)]
    return Assessment(verdict, estimate, _warning(job, model, estimate, logits), untried)


def judge_repair(job: Job, original: Features, repair: Repair, repaired: Features) -> tuple[float, bool]:
    """The estimated accuracy after a repair and its head, and whether the repair is worth keeping.

    It must not be judged harmful, and must be expected to do as well as a new head alone.
    """
    logits = _with_fitted_head(repaired)
    before = _estimate_of_original(job, original)
    after = _estimate_after_repair(job, original, repair, repaired, logits)
    verdict = verdict_between(before, after, original.outputs.logits.argmax(dim=1), logits.argmax(dim=1))
    by_head = _estimate_with_head_alone(job, original)
    return after.accuracy, not verdict.is_harmful and after.accuracy >= by_head.accuracy


def _estimate_of_original(job: Job, original: Features) -> Estimate:
    logits = original.outputs.logits
    belief = accuracy.belief_in(original.fit, logits)
    return accuracy.estimate_accuracy(
        belief, accuracy.mean_confidence(logits), logits, _stated_shares(job, original.fit)
    )


def _estimate_with_head_alone(job: Job, original: Features) -> Estimate:
    no_repair = Repair("original", [])
    return _estimate_after_repair(job, original, no_repair, original, _with_fitted_head(original))


def _estimate_after_repair(
    job: Job, original: Features, repair: Repair, repaired: Features, logits: Tensor
) -> Estimate:
    """For a model that has learnt from the `repaired` features' fit, and now gives these `logits`."""
    untrained = original if repair.kept == "fine-tuned" else repaired
    confidence = accuracy.mean_confidence(untrained.outputs.logits)
    belief = accuracy.belief_on_later_images(repaired.fit, logits)
    shares = _stated_shares(job, repaired.fit)
    return accuracy.estimate_accuracy(belief, confidence, logits, shares, _can_see(repair))


def _estimate_after_any_method(job: Job, original: Features, after: Outputs) -> Estimate:
    """For a model with other features, whose outputs have not been labelled yet."""
    evidence = original.evidence._replace(embeddings=after.embeddings, logits=after.logits)
    evidence = evidence.rows(accuracy.bounded_rows(evidence))
    fit = accuracy.fit_again(original.adapter, evidence)
    belief = accuracy.belief_in(fit, evidence.logits)
    confidence = accuracy.mean_confidence(original.outputs.logits)
    estimate = accuracy.estimate_accuracy(belief, confidence, after.logits, _stated_shares(job, fit))
    # The original with a fitted head may be a good model, and then it limits how good this one can be.
    by_head = _with_fitted_head(original)
    changed = float((by_head.argmax(dim=1) != after.logits.argmax(dim=1)).float().mean())
    return accuracy.bounded_by(_estimate_with_head_alone(job, original), changed, estimate)


def _with_fitted_head(features: Features) -> Tensor:
    return features.fit.head.apply(features.evidence.embeddings, features.evidence.logits)


def _stated_shares(job: Job, fit: Fit) -> Tensor | None:
    return None if job.settings.class_shares == "auto" else fit.sample.inputs.prior


def _held_back_by_the_chain(model: AudoFormer, result: Result, estimate: Estimate, data: Data) -> list[str]:
    """A sentence on the gain that a run gave up for its chain's earlier images, if that gain is clear."""
    if not result.remembered:
        return []
    whole = _with_fitted_head(result.repaired)
    by_head = result.repaired.fit.sample.gain_held_back(whole, result.adapted.outputs.logits)
    by_repair = 100 * ((result.repair.held_back or 0.0) - estimate.accuracy)
    gain = max(by_head, by_repair)
    if gain < _CLEAR_GAIN:
        return []
    command = model.run and start_afresh_command(model.run.folder, data)
    return [
        f"To keep its accuracy on the images of earlier runs, this run held back a gain of about {gain:.0f} "
        "points. If such images no longer come, start afresh from the original model"
        + (f": {command}" if command else ".")
    ]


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
    elif not job.settings.repairs and has_statistics(model.backbone):
        step = "Adapt with no --epochs, so that the run may repair the model's features."
    elif job.settings.labels is None:
        step = "Thirty labels would help most: label images with `review`, and adapt again with --labels."
    elif job.settings.guide is None:
        step = "More labels would help, and so would a --guide."
    else:
        step = "More labels would help most."
    return f"The model is likely to get about {1 - estimate.accuracy:.0%} of such images wrong. {step}"
