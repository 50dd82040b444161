"""What an adaptation writes: its model, what it found, and what later runs need."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from audoformer.core import health, memory, weights
from audoformer.core.evidence import NO_LABEL, Evidence
from audoformer.core.outputs import Outputs
from audoformer.core.unknown import fit_detector
from audoformer.data.image_set import ImageSet
from audoformer.jobs.assessment import Assessment
from audoformer.jobs.classes_draft import suggest_classes
from audoformer.jobs.given_evidence import GivenEvidence
from audoformer.jobs.job import Job
from audoformer.jobs.result import Result
from audoformer.jobs.target_files import Comparison, predictions_file, review_files
from audoformer.models.fingerprint import fingerprint
from audoformer.models.head_update import head_inputs
from audoformer.models.network import AudoFormer
from audoformer.reports.wording import advice_by_labels
from audoformer.runs.lineage import Lineage, StoredGuide
from audoformer.runs.predictions import Decision, decide
from audoformer.runs.scores import score
from audoformer.runs.storage import model_files
from audoformer.settings import Settings


class RunContent(NamedTuple):
    files: dict[str, bytes]
    before: Tensor
    """The classes that the original model predicts."""
    after: Tensor
    labels: Tensor
    """The true classes that score both, and -1 for an image that is not scored."""
    findings: dict[str, Any]
    """The fields of the summary that only an adaptation has."""


def describe_run(
    job: Job,
    model: AudoFormer,
    images: ImageSet,
    lineage: Lineage,
    given: GivenEvidence,
    result: Result,
    old: Decision,
    assessment: Assessment,
) -> RunContent:
    """The run's files and summary fields. `model` gets its detector of unknown images.

    `old` is what the original model decided for each image, or for the first ones.
    """
    fit = result.repaired.fit
    after = result.adapted.outputs
    if result.kept != "original":
        _renew_detector(job, model, after, fit.unknown_scores)
    new = decide(model, after)
    # An image that the original has not seen has no label to score, and does not count as changed.
    compared = len(old.labels)
    old_labels = torch.cat([old.labels, new.labels[compared:]])
    changed_share = int((old_labels != new.labels).sum()) / compared

    # An image whose label the model was given, in this run or earlier in its chain, is never scored.
    is_given = (result.repaired.evidence.labels != NO_LABEL).cpu()
    trained_on = is_given | lineage.were_labelled(images.digests)
    labels = images.labels.where(~trained_on, -1)

    files = model_files(model, job.stored_settings, lineage.described(job.fingerprint.digest))
    labelled = [digest for digest, flag in zip(images.digests, is_given.tolist(), strict=True) if flag]
    files |= _lineage_file(job, model, lineage, given, result, labelled)
    guide_logits = result.repaired.evidence.guide_logits
    files |= predictions_file(
        images,
        new,
        guide_labels=None if guide_logits is None else guide_logits.argmax(dim=1),
        combined_labels=fit.labels if fit.guide_head or labelled else None,
    )
    comparison = Comparison(old_labels, new, compared, trained_on)
    files |= review_files(images, result.repaired.adapter, after, comparison, job.settings.seed)
    if job.settings.classes is None:
        predicted = result.original.outputs.logits.argmax(dim=1).cpu()
        files |= suggest_classes(images.classes, predicted, job.folder.path, job.reporter)

    found = _health(job, result, assessment)
    if job.settings.unknown and result.kept != "original":
        found["evidence"]["unknown_share"] = float((new.labels < 0).float().mean())
    old_scores = score(old_labels, labels, images.classes)
    new_scores = score(new.labels, labels, images.classes)
    if old_scores and new_scores:
        found |= advice_by_labels(old_scores.accuracy, new_scores.accuracy, assessment.verdict)
    findings = {
        "health": found,
        "kept": result.kept,
        "changed_predictions": round(changed_share * len(images)),
        "compared_images": compared,
        "holdout_agreement": result.adapted.holdout_agreement,
        "estimated_accuracy": _percent(assessment.estimate.accuracy),
    }
    return RunContent(files, old_labels, new.labels, labels, findings)


def _renew_detector(job: Job, model: AudoFormer, after: Outputs, unknown_scores: Tensor) -> None:
    """The detector of images of no class reads the model's outputs, so a changed model needs a new one."""
    if job.settings.unknown:
        rows = slice(memory.capacity(len(model.classes)))
        model.detector = fit_detector(after.embeddings[rows], after.logits[rows], unknown_scores[rows])
    elif model.detector:
        job.reporter.warn(
            "The original model could find images of no class. Without --unknown, the new one cannot."
        )
        model.detector = None


def _lineage_file(
    job: Job, model: AudoFormer, lineage: Lineage, given: GivenEvidence, result: Result, labelled: list[bytes]
) -> dict[str, bytes]:
    after = result.adapted.outputs
    now = Evidence(head_inputs(model, after), after.logits, result.repaired.evidence.labels)
    sample = memory.joined(result.remembered, now, job.settings.seed).bounded()
    guide = None
    guide_head = result.repaired.fit.guide_head
    if guide_head:
        guide = StoredGuide(guide_head, given.guide_location, given.guide_prompts, given.guide_fingerprint)
    final = fingerprint(model, unchanged_encoder=None if result.has_new_features else job.fingerprint)
    return lineage.next_file(final, sample, guide, labelled)


def _health(job: Job, result: Result, assessment: Assessment) -> dict[str, Any]:
    """The summary's `health`. This also gives the run's warnings about it."""
    verdict, estimate = assessment.verdict, assessment.estimate
    found = result.repaired.adapter.health_ | verdict._asdict()
    found |= health.compare(
        result.original.fit.sample, result.original.outputs, result.adapted_beside_original
    )
    found["evidence"]["earlier_images"] = len(result.remembered.keys) if result.remembered else 0
    found["accuracy_range"] = [_percent(estimate.low), _percent(estimate.high)]
    found["warning"] = assessment.warning
    found["untried"] = assessment.untried
    found["core_digest"] = weights.digest()
    if job.settings.method == Settings.method:
        for warning in result.repaired.adapter.warnings_:
            job.reporter.warn(warning)
    else:
        found["assumed_shares"] = "equal"
    if verdict.is_harmful and result.kept != "original":
        job.reporter.warn(f"The verdict is {verdict.verdict}. {verdict.reasons[0]}")
    return found


def _percent(share: float) -> float:
    return round(100 * share, 1)
