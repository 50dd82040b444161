"""The decisions of a repair: which normalisation statistics to keep, and whether and on what to self-train.

A good candidate is consistent: it gives an image the class that it gives a second view of that image, and the
image's neighbours. Statistics from only a few of the classes lower this, because they make the model spread
those images over all its classes. But a model that a dark camera has blinded is consistent too, so the
original is also charged for the shift that it leaves in its early layers.
docs/repair.md has the evidence.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.features import one_hot
from audoformer.core.fitting import Fit
from audoformer.core.judge import effective_classes
from audoformer_kernels import knn_search

FEWEST_IMAGES = 10
"""With fewer distinct images, their neighbours and statistics tell nothing."""

_NEIGHBOURS = 5
_WEIGHT_OF_SHIFT = 0.5
_LEAD_OF_THE_ORIGINAL = 0.05
_LATE_SHIFT_OF_A_CAMERA = 0.08
_LEAD_WITHOUT_A_CAMERA = 0.15
_PRICE_OF_NOISE = 0.8
_WORTH_OF_A_STEP = 0.06
_WEIGHT_OF_ANSWERS = 2.0  # those of the given labels, and those of a guide
_LABELS_FOR_HALF_WEIGHT = 30
_GOOD_ENOUGH_ACCURACY = 0.7
_LEAST_COVERAGE = 0.55
_CONFIDENT_SHARE = 0.7
_THUMBNAIL_SIDE = 32
_LEAST_COPY_CORRELATION = 0.98


class Candidate(NamedTuple):
    """One version of the model, by its outputs on a sample of the images."""

    embeddings: Tensor
    logits: Tensor
    second_view_logits: Tensor
    remaining_shift: float
    """How far its early layers' statistics are from those of the images."""
    late_shift: float
    """How far its late layers' stored statistics were, with the layers before them renewed."""


def choose_renewal(
    original: Candidate, renewals: Sequence[Candidate], labels: Tensor, guide_logits: Tensor | None
) -> int | None:
    """The index of the best of the `renewals`, or None if that does not clearly beat the original.

    Each renewal is a step bolder than the one before. `labels` are the true classes that the user gave, and
    negative for the other images.
    """
    scores = [_score(renewal, labels, guide_logits) for renewal in renewals]
    # Scores from few images are noisy, and a bold renewal has the most to lose. Many images favour it.
    price_of_a_step = _PRICE_OF_NOISE / math.sqrt(len(labels)) - _WORTH_OF_A_STEP
    best = max(range(len(scores)), key=lambda step: scores[step] - step * price_of_a_step)
    lead = scores[best] - _score(original, labels, guide_logits)
    if renewals[-1].late_shift > _LATE_SHIFT_OF_A_CAMERA:
        # Undoing a camera's change brings the late layers back. It did not, so the stored statistics are of
        # other things, as under a head that was fitted on a frozen backbone, and their shift proves nothing.
        return best if lead > _LEAD_WITHOUT_A_CAMERA else None
    shift_removed = original.remaining_shift - renewals[best].remaining_shift
    return best if lead + _WEIGHT_OF_SHIFT * shift_removed > _LEAD_OF_THE_ORIGINAL else None


def self_training_may_pay(fit: Fit) -> bool:
    """Whether the head leaves much to gain, and the labels cover enough classes not to erase the others."""
    counts = fit.sample.labelling.probs.argmax(dim=1).bincount()
    wanted_classes = int((fit.sample.inputs.prior > 0).sum())
    coverage = (float(effective_classes(counts)) - 1) / max(wanted_classes - 1, 1)
    return fit.holdout.expected_accuracy < _GOOD_ENOUGH_ACCURACY and coverage > _LEAST_COVERAGE


def confident_labels(fit: Fit, given: Tensor) -> Tensor:
    """The labels to self-train on: the `given` ones, and those of the surest images of each class.

    The other images get -1. Each class keeps the same share, so that the easy ones do not crowd out the rest.
    """
    sample = fit.sample
    confidence, likeliest = sample.labelling.probs[sample.nodes].max(dim=1)
    labels = torch.full_like(given, -1)
    for label in likeliest.unique().tolist():
        members = (likeliest == label).nonzero()[:, 0]
        surest_first = members[confidence[members].argsort(descending=True, stable=True)]
        labels[sample.rows[surest_first[: math.ceil(_CONFIDENT_SHARE * len(members))]]] = label
    is_of_a_class = fit.labels >= 0
    return given.where(given != -1, labels.where(is_of_a_class, -1)).clamp(min=-1)


def distinct_pictures(images: Tensor) -> Tensor:
    """The indices of the [N, channels, height, width] images that are not near copies of an earlier one.

    The statistics of one scene's many frames would pass for a change of camera. Pictures are compared, and
    not embeddings, because all images look alike to a blinded model.
    """
    thumbnails = F.interpolate(images, _THUMBNAIL_SIDE, mode="bilinear", antialias=True)
    patterns = F.normalize((thumbnails - thumbnails.mean(dim=(2, 3), keepdim=True)).flatten(1))
    repeats_earlier = (patterns @ patterns.T > _LEAST_COPY_CORRELATION).tril(diagonal=-1).any(dim=1)
    is_blank = (thumbnails.std(dim=(2, 3)) < 1e-4).all(dim=1)  # these have no pattern to compare
    return (~repeats_earlier & ~is_blank).nonzero()[:, 0]


def _score(candidate: Candidate, labels: Tensor, guide_logits: Tensor | None) -> float:
    if not (candidate.embeddings.isfinite().all() and candidate.logits.isfinite().all()):
        return -math.inf
    predicted = candidate.logits.argmax(dim=1)
    answers = _accuracy_on_labels(predicted, labels)
    if guide_logits is not None:
        answers += _agreement_with_guide(predicted, guide_logits)
    return _consistency(candidate) + _WEIGHT_OF_ANSWERS * answers


def _consistency(candidate: Candidate) -> float:
    """From 0 to 1: how often an image's class is that of its second view, and those of its neighbours."""
    predicted = candidate.logits.argmax(dim=1)
    with_views = (candidate.second_view_logits.argmax(dim=1) == predicted).float().mean()
    centred = candidate.embeddings - candidate.embeddings.mean(dim=0)
    itself = torch.arange(len(centred), device=centred.device)
    _, neighbours = knn_search(centred, centred, _NEIGHBOURS, exclude=itself, backend="reference")
    with_neighbours = (predicted[neighbours] == predicted[:, None]).float().mean()
    return float(with_views + with_neighbours) / 2


def _accuracy_on_labels(predicted: Tensor, labels: Tensor) -> float:
    """It is shrunk towards 0 where the labels are few."""
    return int((predicted == labels).sum()) / (int((labels >= 0).sum()) + _LABELS_FOR_HALF_WEIGHT)


def _agreement_with_guide(predicted: Tensor, guide_logits: Tensor) -> float:
    """Only that beyond chance counts, so a model or a guide that sees one class everywhere has none."""
    classes = guide_logits.shape[1]
    by_guide = guide_logits.argmax(dim=1)
    chance = one_hot(predicted, classes).mean(dim=0) @ one_hot(by_guide, classes).mean(dim=0)
    return float((predicted == by_guide).float().mean() - chance)
