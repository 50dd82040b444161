"""Pseudo-labels from the neighbour graph, with the class shares known or unknown."""

import math

import torch
from torch import Tensor

from audoformer.core.graph import Graph

_SHARPENING = 2.0
_CAUTIOUS_SPREAD = 0.7
_SPREAD = 0.85
_ROUNDS = 4
_TRUST = 0.15
_CENTROID_WEIGHT = 40.0
_BALANCING = 0.5  # 1 would force the shares, and 0 ignore them
_BALANCING_STEPS = 10
_LEAST_EVENNESS = 0.88
_COHERENCE_SLACK = 0.005
_FEW_DOUBTS = 0.2
_COHERENT = 0.8
_SAME_SPREAD = 0.1
_TINY = 1e-12


def cautious_probs(graph: Graph, logits: Tensor) -> Tensor:
    """The model's own probs, smoothed over the graph. It assumes nothing of the shares."""
    return graph.propagate((_SHARPENING * logits).softmax(dim=1), _CAUTIOUS_SPREAD)


def clustered_probs(graph: Graph, logits: Tensor, shares: Tensor) -> Tensor:
    """Soft clustering around class centroids, led by the model's probs and pulled towards `shares`.

    It corrects far more than `cautious_probs`, but gives a class that is absent a part of another's images.
    """
    # A model whose predictions already follow the graph is seldom wrong, and is seldom overruled.
    evidence = _TRUST / (1.01 - graph.coherence(logits.argmax(dim=1))) * logits + shares.log()
    probs = graph.propagate((_SHARPENING * logits + shares.log()).softmax(dim=1), _SPREAD)
    for _ in range(_ROUNDS):
        scores = evidence + _CENTROID_WEIGHT * _centroid_cosines(graph.whitened, probs)
        probs = graph.propagate(_towards(shares, scores), _SPREAD)
    return probs


def fits_uniform_prior(graph: Graph, logits: Tensor) -> bool:
    """Whether lopsided predictions are the model's bias, and not the target's own skew.

    They are if a gentle pull evens them out, and cuts no more of the graph's edges than leaving them does.
    """
    classes = logits.shape[1]
    pulled = clustered_probs(graph, logits, logits.new_full((classes,), 1 / classes)).argmax(dim=1)
    left = cautious_probs(graph, logits).argmax(dim=1)
    return (
        effective_classes(pulled) >= _LEAST_EVENNESS * classes
        and graph.coherence(pulled) >= graph.coherence(left) - _COHERENCE_SLACK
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


def effective_classes(labels: Tensor) -> float:
    """The number of equal classes that would have the entropy of these labels."""
    return math.exp(torch.special.entr(labels.bincount() / len(labels)).sum())


def _centroid_cosines(points: Tensor, probs: Tensor) -> Tensor:
    """Each image is left out of the centroids that it is compared with, or it would only confirm itself."""
    sums = probs.T @ points
    products = points @ sums.T
    squares = sums.square().sum(dim=1) - 2 * probs * products + probs.square()
    return (products - probs) * (squares.clamp(min=0) + 1e-4).rsqrt()


def _towards(shares: Tensor, scores: Tensor) -> Tensor:
    """The softmax, under a bias for each class that moves its mean part of the way to its share."""
    bias = torch.zeros_like(shares)
    for _ in range(_BALANCING_STEPS):
        mean = (scores + bias).softmax(dim=1).mean(dim=0)
        bias = _BALANCING * (bias + ((shares + _TINY) / (mean + _TINY)).log())
    return (scores + bias).softmax(dim=1)
