"""Images that belong to none of the classes: a score for each fitted image, and a detector for later ones."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.evidence import NO_LABEL, NONE_OF_THE_CLASSES
from audoformer.core.propagation import Labelling
from audoformer.core.space import EmbeddingSpace

THRESHOLD = 0.5
"""An image whose score is over this is taken to be of no class."""

_FEW_STAND_OUT = 0.15  # a share of the images
_CAUTION = 1.5  # in log odds
# The prior variances of what true labels may add to the log odds: near each label, and everywhere.
_LOCAL_VARIANCE = 5.0
_GLOBAL_VARIANCE = 2.0
_MOST_LABELS = 1000  # bounds the size of the linear system
_NEWTON_STEPS = 8

# Stored detectors are read with the next two, so they must not change.
_TEMPERATURE = 0.05  # of the exemplars' vote, in cosine
_FAINT = 0.6  # a top logit under this share of `usual_logit` is of no class
_ROWS_AT_ONCE = 4096


def unknown_scores(
    labelling: Labelling, spaces: Sequence[EmbeddingSpace], labels: Tensor, are_expected: bool
) -> Tensor:
    """Each node's score from 0 to 1. `are_expected` is true if the user says that some may have no class."""
    log_odds = labelling.unknown[-1]
    is_of_no_class = labels == NONE_OF_THE_CLASSES
    has_evidence = len(spaces) > 1 or bool((labels != NO_LABEL).any())
    if is_of_no_class.any() or (are_expected and has_evidence):
        # Rejecting an image of a known class costs nothing if its label would have been wrong. So the odds
        # are those of "no class" against "its label is right" (Chow's rule).
        log_odds = log_odds - labelling.probs.amax(dim=1).log()
    else:
        log_odds = cautious(log_odds)
    if is_of_no_class.any():
        log_odds = log_odds + _correction_from_labels(log_odds, spaces, labels)
    return log_odds.sigmoid().where(labels == NO_LABEL, is_of_no_class.float())


def cautious(log_odds: Tensor) -> Tensor:
    """Lower the log odds if few images stand out, since every hard target has a few odd ones."""
    if (log_odds > 0).float().mean() < _FEW_STAND_OUT:
        return log_odds - _CAUTION
    return log_odds


def _correction_from_labels(log_odds: Tensor, spaces: Sequence[EmbeddingSpace], labels: Tensor) -> Tensor:
    """What to add to each node's `log_odds`, by kernel logistic regression on the labelled nodes."""
    labelled = (labels != NO_LABEL).nonzero()[:, 0]
    labelled = labelled[:: 1 + len(labelled) // _MOST_LABELS]
    truth = (labels[labelled] == NONE_OF_THE_CLASSES).float()

    kernel = torch.full((len(labels), len(labelled)), _GLOBAL_VARIANCE, device=labels.device)
    for space in spaces:
        points = F.normalize(space.propagate(F.normalize(space.points + space.whitened)))
        kernel += _LOCAL_VARIANCE / len(spaces) * points @ points[labelled].T
    gram = kernel[labelled]

    # The log odds suppose that both kinds of image are equally common, which the labelled ones are not.
    imbalance = ((truth.sum() + 1) / ((1 - truth).sum() + 1)).log()
    offset = log_odds[labelled] + imbalance
    identity = torch.eye(len(labelled), device=labels.device)
    weights = torch.zeros_like(truth)
    for _ in range(_NEWTON_STEPS):
        correction = gram @ weights
        probs = (offset + correction).sigmoid()
        # Newton's method overshoots where a sure score is wrong, unless the curvature has a floor.
        curvature = (probs * (1 - probs)).clamp(min=0.05)
        system = identity + curvature[:, None] * gram
        weights = torch.linalg.solve(system, curvature * correction + truth - probs)
    return kernel @ weights


class Detector(NamedTuple):
    """Scores later images by the adapted model alone, without the guide or the labels.

    An image takes the scores of the exemplars that are most like it. If none is like it, its logits decide.
    """

    centre: Tensor
    exemplars: Tensor
    """Unit vectors from the `centre` to a sample of the fitted images' embeddings."""
    exemplar_scores: Tensor
    least_similarity: Tensor
    """The cosine at which an exemplar's vote counts as much as the logits do."""
    usual_logit: Tensor
    threshold: Tensor
    """An image whose score is over this is of no class."""

    def scores(self, embeddings: Tensor, logits: Tensor) -> Tensor:
        """[N] scores from 0 to 1, on the device of the adapted model's `embeddings` and `logits`."""
        own = Detector._make(part.to(logits.device, torch.float32) for part in self)
        by_logits = (THRESHOLD + _FAINT - _top_logit(logits.float()) / own.usual_logit).clamp(0, 1)
        scores = []
        for start in range(0, len(embeddings), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            similarities = (F.normalize(embeddings[rows].float() - own.centre) @ own.exemplars.T).float()
            # The logits vote in one more column.
            similarities = torch.cat([similarities, own.least_similarity.expand(len(similarities), 1)], dim=1)
            votes = (similarities / _TEMPERATURE).softmax(dim=1)
            scores.append((votes[:, :-1] * own.exemplar_scores).sum(dim=1) + votes[:, -1] * by_logits[rows])
        return torch.cat(scores)


def fit_detector(embeddings: Tensor, logits: Tensor, scores: Tensor) -> Detector:
    """Make a detector from the adapted model's outputs for a sample of the images, and their scores."""
    count, classes = logits.shape
    centre = embeddings.mean(dim=0)
    exemplars = F.normalize(embeddings - centre)

    # The usual similarity is measured to a neighbour well inside an image's class, past any near copies.
    depth = min(count, max(2, int(0.3 * count / classes)))
    similarities = [(rows @ exemplars.T).topk(depth).values[:, -1] for rows in exemplars.split(_ROWS_AT_ONCE)]

    # The logits alone reject as many of these images as the scores do.
    rejected = min(int((scores > THRESHOLD).sum()), count - 1)
    faintest_kept = _top_logit(logits).sort().values[rejected].clamp(min=1e-6)
    return Detector(
        centre=centre.cpu(),
        exemplars=exemplars.half().cpu(),
        exemplar_scores=scores.cpu(),
        least_similarity=torch.cat(similarities).median().cpu(),
        usual_logit=(faintest_kept / _FAINT).cpu(),
        threshold=torch.tensor(THRESHOLD),
    )


def _top_logit(logits: Tensor) -> Tensor:
    return logits.amax(dim=1) - logits.mean(dim=1)
