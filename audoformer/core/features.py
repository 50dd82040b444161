"""What the labelling network reads: figures for each image and each of its likeliest classes.

None depends on the encoder, its width, the logits' scale or the order of the classes, so one small network
serves every model. Keeping only `CANDIDATES` classes for an image makes its cost independent of their number.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.space import EmbeddingSpace, centroid_cosines

CANDIDATES = 10
OF_A_MODEL, SHARED = 31, 10
"""The number of features from the model, or from the guide; and of the others."""
LOGITS = 3
"""A model's first features, which are scores that the network can weigh as they are."""
EXCLUDED = -30.0
"""The score of a class whose stated share is 0."""
_SHARPNESS = 3.0  # turns standardised logits into those of a typical classifier


class LabellingInputs(NamedTuple):
    spaces: Sequence[EmbeddingSpace]
    """The model's, and perhaps the guide's."""
    logits: Tensor
    """The model's, standardised."""
    labels: Tensor
    """The true class, or -1."""
    prior: Tensor
    """As stated, or else uniform."""
    candidates: Tensor
    """[N, K] classes."""
    features: Tensor
    """[N, K, 2 OF_A_MODEL + SHARED]"""


def logit_scale(logits: Tensor) -> Tensor:
    return logits.var(dim=1, correction=0).mean().sqrt() + 1e-12


def standardised(logits: Tensor) -> Tensor:
    return (logits - logits.mean(dim=1, keepdim=True)) / logit_scale(logits)


def one_hot(labels: Tensor, classes: int) -> Tensor:
    """All 0 for a label of -1."""
    return (labels[:, None] == torch.arange(classes, device=labels.device)).float()


def with_true_labels(probs: Tensor, labels: Tensor) -> Tensor:
    """Rows that have a true label take it."""
    rows = (labels >= 0).nonzero()[:, 0]
    return probs.index_copy(0, rows, one_hot(labels[rows], probs.shape[1])) if len(rows) else probs


def ridge_from_labelled(space: EmbeddingSpace, labels: Tensor, values: Tensor) -> Tensor:
    """Ridge regression of the labelled rows' `values`. A labelled row is left out of its own."""
    rows = (labels >= 0).nonzero()[:, 0]
    if not len(rows):
        return torch.zeros_like(values)
    points = F.pad(space.points + space.whitened, (0, 1), value=0.5)
    known, wanted = points[rows], values[rows]
    if len(rows) < known.shape[1]:  # the smaller of two equivalent systems
        influence = torch.linalg.solve(known @ known.T + torch.eye(len(rows), device=rows.device), known).T
    else:
        influence = torch.linalg.solve(
            known.T @ known + torch.eye(known.shape[1], device=rows.device), known.T
        )
    fitted, leverage = points @ (influence @ wanted), (known * influence.T).sum(dim=1, keepdim=True)
    return fitted.index_copy_(0, rows, (fitted[rows] - leverage * wanted) / (1 - leverage))


def labelling_inputs(
    spaces: Sequence[EmbeddingSpace],
    logits: Tensor,
    guide_logits: Tensor | None,
    labels: Tensor,
    stated_prior: Tensor | None,
) -> LabellingInputs:
    """A guide that knows no class names is lent the model's logits."""
    count, classes = logits.shape
    prior = logits.new_full((classes,), 1 / classes) if stated_prior is None else stated_prior
    plain, truth = standardised(logits), one_hot(labels, classes)
    named = [plain, plain if guide_logits is None else guide_logits][: len(spaces)]
    seconds = [_without_style(spaces[0], plain), plain][: len(spaces)]
    opinions = [_opinions(*parts, labels, prior) for parts in zip(spaces, named, seconds, strict=True)]
    probe = sum((ridge_from_labelled(space, labels, truth) for space in spaces), 0 * truth) / len(spaces)

    support = (3 * probe).clamp_(min=0).add_(100 * truth)
    for opinion in opinions:
        for probs in opinion:
            support += probs.sqrt()
    candidates = support.where(prior > 0, -1).topk(min(classes, CANDIDATES)).indices

    def at_candidates(values: Tensor | float) -> Tensor:
        if not isinstance(values, Tensor):
            return logits.new_full(candidates.shape, values)
        return values.expand(count, classes).gather(1, candidates)

    columns = [
        at_candidates(values)
        for parts in zip(spaces, named, opinions, strict=True)
        for values in _features(*parts, prior)
    ]
    columns += [at_candidates(0.0)] * (2 * OF_A_MODEL - len(columns))
    given = truth.sum(dim=0)
    shared: list[Tensor | float] = [
        2 * probe,
        given.log1p(),
        given.sum().log1p() / 3,
        ((given + 0.5) / (given.sum() * prior + 0.5)).log(),
        (prior * classes + 0.05).log(),
        float(stated_prior is not None),
        float(guide_logits is not None),
        min(math.log(classes), 5.5) / 2 - 1,
        min(max(math.log(count / classes), -2), 5) / 2 - 1,
        min(math.log(count), 7.5) / 2 - 2.5,
    ]
    features = torch.stack([*columns, *map(at_candidates, shared)], dim=2)
    return LabellingInputs(spaces, plain, labels, prior, candidates, features)


class _Opinions(NamedTuple):
    """Class probabilities, by rules that assume more and more of the class prior."""

    plain: Tensor
    smoothed: Tensor
    debiased: Tensor
    clustered: Tensor
    clustered_again: Tensor


def _opinions(
    space: EmbeddingSpace, logits: Tensor, second: Tensor, labels: Tensor, prior: Tensor
) -> _Opinions:
    plain, debiased = standardised(logits), standardised(logits - logits.mean(dim=0))
    return _Opinions(
        (_SHARPNESS * plain).softmax(dim=1),
        (_SHARPNESS * space.propagate(plain)).softmax(dim=1),
        (_SHARPNESS * space.propagate(debiased)).softmax(dim=1),
        _clustered(space, debiased, labels, prior),
        _clustered(space, second, labels, prior),
    )


def _without_style(space: EmbeddingSpace, logits: Tensor) -> Tensor:
    """The logits that the same head would give to the whitened embeddings."""
    weight = space.coordinates.T @ (logits - logits.mean(dim=0)) / (space.variances + 0.01)[:, None]
    restyled = space.whitened @ weight
    return standardised(restyled - restyled.mean(dim=0))


def _clustered(space: EmbeddingSpace, logits: Tensor, labels: Tensor, prior: Tensor) -> Tensor:
    """Soft k-means from the logits, balanced towards the prior and smoothed over the graph."""
    scores = _SHARPNESS * logits
    for _ in range(5):
        probs = (scores + prior.log().clamp(min=EXCLUDED)).softmax(dim=1)
        for _ in range(5):  # Sinkhorn's steps, damped so that a strong skew survives
            probs = F.normalize(probs.mul_((prior / (probs.mean(dim=0) + 1e-6)).sqrt()), p=1, eps=1e-30)
        probs = with_true_labels(probs, labels)
        probs = space.propagate(probs).lerp_(probs, 0.5)
        scores = centroid_cosines(space.whitened, probs).mul_(20).add_(logits, alpha=1.5)
    return probs


def _likenesses(space: EmbeddingSpace, logits: Tensor) -> list[Tensor]:
    """By the logits and by the embeddings: 1 for a class's most typical images, and 0 for other classes'.

    An image of no class is low in every column.
    """
    count, classes = logits.shape
    size, smoothed = min(count, max(2, int(0.3 * count / classes))), space.propagate(logits - logits.mean())
    members = torch.zeros_like(logits).scatter_(0, smoothed.topk(size, dim=0).indices, 1.0)
    others = F.normalize(members.amax(dim=1, keepdim=True) - members, p=1, dim=0)

    def rescaled(values: Tensor) -> Tensor:
        low = (values * others).sum(dim=0)
        height = values.topk(size, dim=0).values.mean(dim=0) - low
        return ((values - low) / (height + 1e-3 * height.abs().mean() + 1e-12)).clamp_(-1, 1.5)

    by_logits = rescaled(smoothed)
    for _ in range(2):
        by_embeddings = rescaled(space.propagate(centroid_cosines(space.whitened, members)))
        likeness, nearest = by_logits.lerp(by_embeddings, 0.5).max(dim=1, keepdim=True)
        members = torch.zeros_like(logits).scatter_(1, nearest, (likeness > 0.6).float())
    return [by_logits, by_embeddings]


def _features(space: EmbeddingSpace, logits: Tensor, opinions: _Opinions, prior: Tensor) -> Iterator[Tensor]:
    plain, debiased = standardised(logits), standardised(logits - logits.mean(dim=0))
    # For each image and class.
    for scores in (plain, debiased):
        yield (scores - scores.amax(dim=1, keepdim=True)).clamp(min=-6) / 2
    yield (opinions.clustered + opinions.clustered_again + 2e-3).log() / 4
    yield from opinions
    yield (_SHARPNESS * debiased).softmax(dim=1)
    yield plain.clamp(-4, 8) / 2
    yield debiased.clamp(-4, 8) / 2
    yield ((logits - logits.mean()) / (logits.std(correction=0) + 1e-12)).clamp(-4, 8) / 2
    likenesses = _likenesses(space, logits)
    yield from likenesses
    # For each class.
    deviations = plain.std(dim=0, correction=0)
    yield ((deviations + 1e-3) / (deviations.mean() + 1e-3)).log()
    yield plain.amax(dim=0).clamp(-4, 8) / 2
    clustered, mass = opinions.clustered, opinions.clustered.sum(dim=0) + 1
    yield ((mass + 1) / (len(plain) * prior + 2)).log()
    yield 2 * (clustered * space.from_neighbours(clustered)).sum(dim=0) / mass - 1
    yield (clustered * plain).sum(dim=0) / mass / 2
    yield 2 * (clustered * opinions.clustered_again).sum(dim=0) / mass - 1
    # For each image.
    for likeness in likenesses:
        yield 2 * likeness.amax(dim=1, keepdim=True) - 1
    yield 2 * space.similarities[:, :3].mean(dim=1, keepdim=True) - 1
    yield 2 * space.mutual.mean(dim=1, keepdim=True) - 1
    # For the whole target.
    yield 2 * deviations.square().mean() - 1
    yield 2 * (space.from_neighbours(debiased) * debiased).mean() - 1
    for probs in (opinions.plain, opinions.smoothed, clustered):
        yield 3 * space.coherence(probs.argmax(dim=1)).clamp(min=0) - 2
    yield 2 * space.similarities.mean() - 1
    yield 4 * (clustered * centroid_cosines(space.whitened, clustered)).sum(dim=1).mean() - 1


Problem = LabellingInputs  # its name in an Adapter that was pickled at format 3
