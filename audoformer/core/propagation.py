"""Pseudo-labels from the neighbour graph, with the class shares known or unknown."""

import math
from functools import partial

import torch
from torch import Tensor

from audoformer.core.graph import Graph
from audoformer.core.tiles import by_rows, product, tiles, total

_SHARPENING = 2.0  # on the model's logits, so that its sure images outweigh its unsure ones
_CAUTIOUS_SPREAD = 0.7  # the share of an image's probs that comes from its neighbours
_SPREAD = 0.85  # the same, while clustering
_DOUBTFUL_SPREAD = 0.5  # the same, where the clusters are not trusted, nor then the neighbours
_OWN_VOTE = 0.15  # the model's own share of a blend, which keeps its sure images from unsure clusters
_ROUNDS = 4  # of clustering; with more, clusters drift away from their names
_TRUST = 0.15  # the weight of logits whose predictions ignore the graph
_CENTROID_WEIGHT = 40.0  # turns a cosine to a centroid into a logit
_BALANCING = 0.5  # 1 would force the prior, and 0 ignore it
_BALANCING_STEPS = 10  # each halves the distance to the fixed point
_STANDARD_SPREAD = 3.0  # the standard deviation that debiased logits are given
_EXCHANGES = 0.08  # the share of exchanged labels at which clusters get half the weight,
_EXCHANGES_PER_BIAS = 0.35  # and how it grows with the model's bias, which is a sign of its errors
_AXIS_RIDGE = 0.01  # of the mean variance, in regressing the logits on the principal axes
_LEAST_EVENNESS = 0.88  # of the classes: the effective number that counts as even
_COHERENCE_SLACK = 0.005  # a loss of coherence that is noise
_COHERENCE_PER_MOVE = 2 / 3  # for each share of the predictions that equal shares would overturn
_FEW_DOUBTS = 0.2  # the most images that may lie near a boundary, for a model in its domain
_COHERENT = 0.8  # and the least coherence of its predictions
_SAME_SPREAD = 0.1  # and the most that relabelling may change their effective number of classes
_TINY = 1e-12


def unaided_probs(logits: Tensor, prior: Tensor | None = None, given: Tensor | None = None) -> Tensor:
    """The model's own probs, sharpened.

    Here and below, `given` holds the true labels that are known, and -1 for the other images.
    """
    bias = 0.0 if prior is None else prior.log()
    return _clamp(by_rows(lambda rows: (_SHARPENING * rows + bias).softmax(dim=1), logits), given)


def cautious_probs(graph: Graph, logits: Tensor, given: Tensor | None = None) -> Tensor:
    """The model's own probs, smoothed over the graph. It assumes nothing of the prior."""
    return _spread(graph, unaided_probs(logits), _CAUTIOUS_SPREAD, given)


def clustered_probs(graph: Graph, logits: Tensor, prior: Tensor, given: Tensor | None = None) -> Tensor:
    """Soft clustering around class centroids, led by the model's probs and pulled towards `prior`.

    It corrects far more than `cautious_probs`, but gives a class that is absent a part of another's images.
    """
    # A model whose predictions already follow the graph is seldom wrong, and is seldom overruled.
    trust, log_prior = _TRUST / (1.01 - graph.coherence(logits.argmax(dim=1))), prior.log()
    probs = _spread(graph, unaided_probs(logits, prior), _SPREAD, given)
    for _ in range(_ROUNDS):
        sums = probs.T @ graph.whitened
        for points, rows, members in tiles(graph.whitened, logits, probs):
            scores = torch.add(log_prior, rows, alpha=trust)
            members.copy_(scores.add_(_cosines(sums, points, members), alpha=_CENTROID_WEIGHT).softmax(dim=1))
        _spread(graph, _pull_towards(prior, probs), _SPREAD, given)
    return probs


def blended_probs(
    graph: Graph, logits: Tensor, prior: Tensor, clustered: Tensor, given: Tensor | None = None
) -> tuple[Tensor, float]:
    """The `clustered` probs as far as they can be trusted, else the debiased model's; and that trust.

    Mending a bias moves images from classes that have too many to classes that have too few. Clusters that
    also trade images between classes follow something else than the model does, and may have wrong names.
    """
    cautious = cautious_probs(graph, logits, given).argmax(dim=1)
    if prior.amax() == prior.amin():  # each class's logit should then have the same mean
        mean = logits.mean(dim=0)
        size = _size(logits, mean)
        whitened = _whitened_logits(graph, logits, mean, size)
        clustered = clustered_probs(graph, whitened, prior, given).add_(clustered).div_(2)
        debiased = by_rows(
            lambda rows: (_STANDARD_SPREAD * (rows - mean) / size).softmax(dim=1), logits, out=whitened
        )
    else:
        debiased = _pull_towards(prior, unaided_probs(logits, prior))
    allowed = _EXCHANGES + _EXCHANGES_PER_BIAS * misplaced_share(logits.argmax(dim=1), prior)
    trust = 1 / (1 + (_exchanged_share(cautious, clustered.argmax(dim=1), len(prior)) / allowed) ** 2)
    blended = _spread(graph, debiased, _DOUBTFUL_SPREAD, given).lerp_(clustered, trust)
    del clustered  # its memory serves the next line
    return blended.lerp_(unaided_probs(logits, prior, given), _OWN_VOTE), trust


def fits_uniform_prior(graph: Graph, logits: Tensor, clustered: Tensor | None = None) -> bool:
    """Whether lopsided predictions are the model's bias, and not the target's own skew.

    They are if a gentle pull evens them out, and cuts no more of the graph's edges than leaving them does.
    One shapeless class can be cut evenly too, so the more must move, the clearer the groups must be.
    `clustered` spares that pull, if the caller has made it.
    """
    classes = logits.shape[1]
    uniform = logits.new_full((classes,), 1 / classes)
    if clustered is None:
        clustered = clustered_probs(graph, logits, uniform)
    pulled, left = clustered.argmax(dim=1), cautious_probs(graph, logits).argmax(dim=1)
    least_coherence = max(
        graph.coherence(left) - _COHERENCE_SLACK,
        _COHERENCE_PER_MOVE * misplaced_share(left, uniform),
    )
    return (
        effective_classes(pulled) >= _LEAST_EVENNESS * classes and graph.coherence(pulled) >= least_coherence
    )


def is_in_domain(graph: Graph, logits: Tensor, proposed: Tensor) -> bool:
    """Whether the model's own predictions are better labels than the `proposed` ones.

    A shift moves images onto the model's boundaries. Where few lie there, and the proposal finds no bias to
    correct, the model knows the classes better than the graph does.
    """
    top, predicted = logits.topk(2).values, logits.argmax(dim=1)
    margins = top[:, 0] - top[:, 1]
    return (
        float((margins < margins.median() / 2).float().mean()) < _FEW_DOUBTS
        and graph.coherence(predicted) > _COHERENT
        and math.isclose(effective_classes(proposed), effective_classes(predicted), rel_tol=_SAME_SPREAD)
    )


def misplaced_share(labels: Tensor, prior: Tensor) -> float:
    """The least share of the labels that must change for their classes to have this prior."""
    return float((labels.bincount(minlength=len(prior)) / len(labels) - prior).abs().sum() / 2)


def effective_classes(labels: Tensor) -> float:
    """The number of equal classes that would have the entropy of these labels."""
    return math.exp(torch.special.entr(labels.bincount() / len(labels)).sum())


def centroid_cosines(points: Tensor, probs: Tensor) -> Tensor:
    """Each image is left out of the centroids that it is compared with, or it would only confirm itself."""
    return by_rows(partial(_cosines, probs.T @ points), points, probs)


def _cosines(sums: Tensor, points: Tensor, probs: Tensor) -> Tensor:
    products = product(points, sums.T)
    others = products - probs
    squares = torch.addcmul(sums.square().sum(dim=1), probs, products.add_(others), value=-1)
    return others.mul_(squares.clamp_(min=0).add_(1e-4).rsqrt_())


def _spread(graph: Graph, probs: Tensor, share: float, given: Tensor | None) -> Tensor:
    """In place, as are the next two."""
    return _clamp(graph.propagate(_clamp(probs, given), share, in_place=True), given)


def _clamp(probs: Tensor, given: Tensor | None) -> Tensor:
    if given is None:
        return probs
    labelled = given[:, None] >= 0
    return probs.masked_fill_(labelled, 0.0).scatter_add_(1, given.clamp(min=0)[:, None], labelled.to(probs))


def _pull_towards(prior: Tensor, probs: Tensor) -> Tensor:
    """By a factor for each class that moves its mean part of the way to the prior."""

    def sums(factors: Tensor, rows: Tensor) -> Tensor:
        return factors * ((rows @ factors).reciprocal() @ rows)

    factors = torch.ones_like(prior)
    for _ in range(_BALANCING_STEPS):
        mean = total(partial(sums, factors), probs) / len(probs)
        factors = (factors * (prior + _TINY) / (mean + _TINY)) ** _BALANCING
    return probs.mul_(factors).div_(probs.sum(dim=1, keepdim=True))


def _whitened_logits(graph: Graph, logits: Tensor, mean: Tensor, size: Tensor) -> Tensor:
    """What the same head gives for the whitened embeddings, where background and style count for less."""
    gram = graph.points.T @ graph.points
    gram.diagonal().add_(_AXIS_RIDGE * gram.diagonal().mean() + _TINY)
    head = torch.linalg.solve(
        gram, total(lambda points, rows: points.T @ (rows - mean), graph.points, logits)
    )
    whitened = by_rows(lambda points: product(points, head), graph.whitened)
    centre = whitened.mean(dim=0)
    factor = size / _size(whitened, centre)
    return whitened.sub_(centre).mul_(factor)


def _size(values: Tensor, mean: Tensor) -> Tensor:
    return (total(lambda rows: (rows - mean).square().sum(), values) / values.numel()).sqrt() + _TINY


def _exchanged_share(old: Tensor, new: Tensor, classes: int) -> float:
    """The share of labels that differ, beyond the fewest that could give the new class counts."""
    return float((old != new).float().mean()) - misplaced_share(
        old, new.bincount(minlength=classes) / len(new)
    )
