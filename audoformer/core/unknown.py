"""Find the images that belong to none of the classes.

Each class has a core: the images that the logits, smoothed over the graph, place there most firmly. A
stranger is far from every core, both by its logits and by its embedding. So are some images of every hard
target, which is why the bar is raised only where the far images show themselves as a group of their own.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.graph import Graph
from audoformer.core.memory import capacity, lots
from audoformer.core.propagation import centroid_cosines

THRESHOLD = 0.5

_NEIGHBOURS_SHARE = 0.85  # the share of an image's evidence that comes from its neighbours
_CORE = 0.3  # of an average class
_EMBEDDING_WEIGHT = 0.6  # in an image's likeness to a class; its logit has the rest
_MEMBER = 0.6  # the likeness from which an image joins its class's centroid
_GROWING_ROUNDS = 4
_RUNNER_UP = 0.5  # the weight of the next class: an image between two classes is doubtful, not strange
_BARS = 0.55, 0.5, 0.45, 0.4, 0.35, 0.3  # the familiarities under which a group of strangers is looked for
_LOWEST_BAR = 0.2  # under this, an image is a stranger even on its own
_LOWEST_GUIDED_BAR = 0.0  # a guide scores low whatever its prompt describes badly, such as portraits
_APART = 0.88  # the coherence of "stranger or not" from which they are a group
_MANY = 0.45  # times the bar: a share of the images that the known classes' tails do not reach
_PUZZLING = 0.5  # their median margin over the next class, as a share of the other images'
_GAP = 0.1  # half the width of the band around a bar
_SPARSE = 0.6  # the band is a gap if it holds under this share of the number of images below it
_SOFTNESS = 0.1  # of the step from known to strange, in familiarity

_TEMPERATURE = 0.05  # of the detector's vote, in cosine
_LONELY = 0.5  # the quantile of the known images' similarities under which no exemplar is near
_FAINT = 0.6  # a top logit under this share of the usual one makes such an image a stranger
_ROWS_AT_ONCE = 4096


def stranger_scores(graph: Graph, logits: Tensor, guided: bool) -> Tensor:
    """From 0 to 1. Over `THRESHOLD`, an image is taken for a stranger."""
    smoothed = graph.propagate(logits, _NEIGHBOURS_SHARE)
    familiarity, top = _familiarity(graph, smoothed), smoothed.topk(2).values
    # A guide is sure of strangers too, so its margins tell nothing.
    bar = _bar(graph, familiarity, None if guided else top[:, 0] - top[:, 1])
    bar = bar or (_LOWEST_GUIDED_BAR if guided else _LOWEST_BAR)
    return ((bar - familiarity) / _SOFTNESS).sigmoid()


def _familiarity(graph: Graph, smoothed: Tensor) -> Tensor:
    """About 1 in a class's core, and 0 for an image that is no more like any class than other classes are."""
    count, classes = smoothed.shape
    size = min(count, max(2, int(_CORE * count / classes)))
    members = torch.zeros_like(smoothed).scatter_(0, smoothed.topk(size, dim=0).indices, 1.0)
    others = members.amax(dim=1, keepdim=True) - members

    def standardised(values: Tensor) -> Tensor:
        low = (values * others).sum(dim=0) / others.sum(dim=0).clamp(min=1)
        height = values.topk(size, dim=0).values.mean(dim=0) - low
        return ((values - low) / height).where(height > 1e-6, 1.0)

    by_logits = standardised(smoothed)
    for _ in range(_GROWING_ROUNDS):
        by_embeddings = standardised(
            graph.propagate(centroid_cosines(graph.whitened, members), _NEIGHBOURS_SHARE, in_place=True)
        )
        likeness, nearest = by_logits.lerp(by_embeddings, _EMBEDDING_WEIGHT).topk(2)
        members = torch.zeros_like(members).scatter_(
            1, nearest[:, :1], (likeness[:, :1] > _MEMBER).to(members)
        )
    return likeness[:, 0] + _RUNNER_UP * likeness[:, 1].clamp(min=0)


def _bar(graph: Graph, familiarity: Tensor, margins: Tensor | None) -> float | None:
    """The highest under which images keep to themselves, puzzle the model, and are many or beyond a gap."""
    for bar in _BARS:
        below = familiarity < bar
        many = below.float().mean() > _MANY * bar
        gap = ((familiarity - bar).abs() <= _GAP).sum() + 1 < _SPARSE * (familiarity < bar - _GAP).sum()
        # Other kinds of a known class are far from its core too, but the model is nearly as sure of them.
        puzzling = margins is None or margins[below].nanmedian() < _PUZZLING * margins[~below].nanmedian()
        if (many or gap) and puzzling and graph.coherence(below.long()) > _APART:
            return bar
    return None


class Detector(NamedTuple):
    """Tells strangers by the adapted model alone: an image is one if its score is over `threshold`.

    An image takes the scores of the run's images that are most like it. If none is, its logits decide.
    """

    centre: Tensor
    exemplars: Tensor
    exemplar_scores: Tensor
    least_similarity: Tensor
    usual_logit: Tensor
    threshold: Tensor

    def scores(self, embeddings: Tensor, logits: Tensor) -> Tensor:
        """[N], from 0 to 1, on the device of the adapted model's `embeddings` and `logits`."""
        centre, exemplars, scores, least, usual, _ = (part.to(logits.device, torch.float32) for part in self)
        by_logits = (THRESHOLD + _FAINT - _top_logit(logits.float()) / usual).clamp(0, 1)
        points, found = F.normalize(embeddings.float() - centre), []
        for tile, fallback in zip(points.split(_ROWS_AT_ONCE), by_logits.split(_ROWS_AT_ONCE), strict=True):
            similarity = torch.cat([(tile @ exemplars.T).float(), least.expand(len(tile), 1)], dim=1)
            votes = (similarity / _TEMPERATURE).softmax(dim=1)
            found.append((votes[:, :-1] * scores).sum(dim=1) + votes[:, -1] * fallback)
        return torch.cat(found)


def fit_detector(embeddings: Tensor, logits: Tensor, scores: Tensor, seed: int) -> Detector:
    """From the adapted model's outputs for the run's images, and their `stranger_scores`."""
    count, classes = logits.shape
    rows = lots(scores.new_full((count,), -1), seed).topk(min(count, capacity(classes))).indices
    centre, known = embeddings.mean(dim=0), scores[rows] <= scores[rows].min().clamp(min=THRESHOLD)
    exemplars = F.normalize(embeddings[rows] - centre)
    # Well into an image's own class, so that its near copies do not set the standard.
    depth = min(len(rows), max(2, int(_CORE * int(known.sum()) / classes)))
    tiles = exemplars[known].split(_ROWS_AT_ONCE)
    similarities = torch.cat([(tile @ exemplars.T).topk(depth).values[:, -1] for tile in tiles])
    usual_logit = _top_logit(logits[rows][known]).median().clamp(min=1e-6)
    parts = centre, exemplars.half(), scores[rows], similarities.quantile(_LONELY), usual_logit
    return Detector._make(part.cpu() for part in (*parts, torch.tensor(THRESHOLD)))


def _top_logit(logits: Tensor) -> Tensor:
    return logits.amax(dim=1) - logits.mean(dim=1)
