"""Repair a model's features before its head is fitted, by renewing its BatchNorm statistics.

Each candidate costs two forward passes over a bounded sample of the images, and `core.candidates` picks one.
"""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from audoformer.core.candidates import FEWEST_IMAGES, Candidate, choose_renewal, distinct_pictures
from audoformer.core.evidence import NO_LABEL, Evidence
from audoformer.core.outputs import Outputs
from audoformer.data.image_set import ImageSet
from audoformer.data.views import turned_and_zoomed
from audoformer.jobs.job import Job
from audoformer.models.fingerprint import in_eval_mode
from audoformer.models.head_update import head_inputs, head_outputs
from audoformer.models.network import AudoFormer
from audoformer.models.normalisation import (
    Renewal,
    copy_statistics,
    has_statistics,
    set_statistics,
    visiting_layers,
)
from audoformer.runtime.hardware import autocast, choose_precision
from audoformer.settings import Settings

CAUTIONS = (0.5, 0.15, 0.0)
"""One candidate for each: from only the layers whose shift is plain, to every layer in full."""

# The budgets are in arithmetic and not in seconds, so that a run repeats.
_FLOPS_ON_A_CPU = 8e12
_FLOPS_ON_A_CARD = 800e12
_MOST_IMAGES = 320
_IMAGES_TO_JUDGE_ON = 512
_FEWEST_IMAGES_WORTH_A_TRY = 32
_PIXELS_IN_A_BATCH = 32 * 224**2  # twice as many outgrow a CPU's caches, and take twice as long an image
_NO_SHIFT = 0.02  # new images of the kind that a model was trained on give about half of this


class Repair(NamedTuple):
    kept: Literal["original", "renormalised", "fine-tuned"]
    untried: list[str]
    """Sentences on what the run left untried."""
    shift: float | None = None
    """How far the images are from the original's statistics, if that was measured. See `Renewal`."""
    held_back: float | None = None
    """The estimated accuracy, from 0 to 1, of a repair that was undone to protect a chain."""


def may_repair(model: AudoFormer, settings: Settings) -> bool:
    return settings.repairs and has_statistics(model.backbone)


def images_to_judge_on(model: AudoFormer, settings: Settings, labels: Tensor) -> int:
    """How many of the first images the original and its repair both embed, before one embeds the rest.

    Given `labels` may be those of a sample's changed images, whose others are then no fair sample.
    """
    if may_repair(model, settings) and (labels == NO_LABEL).all():
        return min(len(labels), _IMAGES_TO_JUDGE_ON)
    return len(labels)


def repair_features(job: Job, model: AudoFormer, images: ImageSet, evidence: Evidence) -> Repair:
    """Leaves the best of the candidates in `model`. `evidence` is the original's, for the first images."""
    if not may_repair(model, job.settings):
        return Repair("original", [])
    affordable = affordable_images(job, model, images, passes=2 * (1 + len(CAUTIONS)))
    if affordable < min(len(images), _FEWEST_IMAGES_WORTH_A_TRY):
        if job.settings.is_automatic:
            return _untried("this model is too large for the default's budget. --epochs 1 asks for it")
        affordable = _FEWEST_IMAGES_WORTH_A_TRY

    rows = _sample_rows(evidence.labels.cpu(), min(affordable, _MOST_IMAGES))
    inputs = images.inputs(rows)
    # Unlike cards may round differently, so all processes take the first one's decisions.
    distinct = job.processes.collect(distinct_pictures(inputs).cpu())[0]
    if len(distinct) < FEWEST_IMAGES:
        return _untried(f"that takes at least {FEWEST_IMAGES} images that are not near copies")
    rows, inputs = rows[distinct], inputs[distinct]

    with_no_change = Renewal(caution=math.inf)
    _embed_sample(job, model, inputs, with_no_change)
    shift = job.processes.collect(with_no_change.remaining_shift)[0]
    if shift < _NO_SHIFT:
        return Repair("original", [], shift)

    views = turned_and_zoomed(inputs, torch.Generator().manual_seed(job.settings.seed))
    view_logits = _embed_sample(job, model, views).logits
    original = Candidate(
        evidence.embeddings[rows], evidence.logits[rows], view_logits, shift, with_no_change.late_shift
    )
    renewals, statistics = [], []
    stored = copy_statistics(model.backbone)
    for caution in job.reporter.track(CAUTIONS, "Comparing statistics"):
        renewals.append(_renew(job, model, inputs, views, caution))
        statistics.append(copy_statistics(model.backbone))
        set_statistics(model.backbone, stored)

    guide_logits = None if evidence.guide_logits is None else evidence.guide_logits[rows]
    best = job.processes.collect(choose_renewal(original, renewals, evidence.labels[rows], guide_logits))[0]
    if best is None:
        return Repair("original", [], shift)
    set_statistics(model.backbone, job.processes.collect(statistics[best])[0])
    job.reporter.say(f"Trying new normalisation statistics, from {len(rows):,} images.")
    return Repair("renormalised", [], shift)


def _untried(reason: str) -> Repair:
    return Repair("original", [f"New normalisation statistics were not tried: {reason}."])


@torch.no_grad()
def affordable_images(job: Job, model: AudoFormer, images: ImageSet, passes: int) -> int:
    """How many images the budget of one step allows, where each takes so many forward `passes`."""
    with in_eval_mode(model), FlopCounterMode(display=False) as counter:
        model.backbone.embed(images.inputs(torch.arange(1)))
    budget = _FLOPS_ON_A_CARD if job.device.type == "cuda" else _FLOPS_ON_A_CPU
    return int(budget / passes / max(counter.get_total_flops(), 1))


def _sample_rows(labels: Tensor, count: int) -> Tensor:
    """A fair sample of `count` images, except that labelled ones may take up to half of its places."""
    is_preferred = torch.zeros(len(labels), dtype=torch.bool)
    is_preferred[(labels >= 0).nonzero()[: count // 2, 0]] = True
    # The images are in the order of a hash, so the first ones are a fair sample.
    return is_preferred.argsort(descending=True, stable=True)[:count].sort().values


def _renew(job: Job, model: AudoFormer, inputs: Tensor, views: Tensor, caution: float) -> Candidate:
    """Give the model new statistics, and return its outputs with them."""
    renewal = Renewal(caution)
    plain = _embed_sample(job, model, inputs, renewal)
    view_logits = _embed_sample(job, model, views).logits
    return Candidate(
        head_inputs(model, plain), plain.logits, view_logits, renewal.remaining_shift, renewal.late_shift
    )


@torch.no_grad()
def _embed_sample(job: Job, model: AudoFormer, inputs: Tensor, renewal: Renewal | None = None) -> Outputs:
    """The model's outputs. With a `renewal`, the same pass renews its statistics."""
    backbone = model.backbone
    batch_count = min(math.ceil(inputs[:, 0].numel() / _PIXELS_IN_A_BATCH), len(inputs))
    parts = []
    with in_eval_mode(model), autocast(job.device, choose_precision(job.settings.precision, job.device)):
        for batch in inputs.tensor_split(batch_count):
            chunks = backbone.chunks(batch)
            if renewal is None:
                parts += [backbone.embed(chunk) for chunk in chunks]
            else:
                # Statistics need the batch whole. Joining its chunks keeps their faster memory layout.
                with visiting_layers(backbone, renewal):
                    parts.append(backbone.embed(torch.cat(chunks)))
    return head_outputs(model, torch.cat(parts).float())
