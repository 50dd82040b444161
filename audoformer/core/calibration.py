"""Confidence that means something: estimate the accuracy without labels, and scale the logits to match it."""

import math

from torch import Tensor

from audoformer.core.graph import Graph

_CAUTION = 1.1  # a power on the estimate, since none of its parts sees a whole group with the wrong name
_WIDEST_SCALE = 8.0  # on the logits, up or down
_BISECTIONS = 14  # which fix the scale to 0.03%
_SAMPLE = 4000  # rows, which fix a mean confidence to within a point


def expected_accuracy(graph: Graph, logits: Tensor, probs: Tensor, labels: Tensor) -> float:
    """Of `labels`: the mean of three estimates that err in different ways.

    They are the graph's own probability for the labels, how often the model gives them unaided, and how
    often it gives two neighbours the same class.
    """
    predicted = logits.argmax(dim=1)
    believed, unaided = probs.gather(1, labels[:, None]).mean(), (labels == predicted).float().mean()
    return math.pow((float(believed + unaided) + graph.agreement(predicted)) / 3, _CAUTION)


def sample_of(rows: Tensor) -> Tensor:
    return rows[:: math.ceil(len(rows) / _SAMPLE)]


def scale_for(logits: Tensor, accuracy: float) -> float:
    """The factor on `logits` that makes their mean confidence `accuracy`. It changes no prediction."""
    low, high = 1 / _WIDEST_SCALE, _WIDEST_SCALE
    for _ in range(_BISECTIONS):
        middle = math.sqrt(low * high)
        too_sure = (middle * logits).softmax(dim=1).amax(dim=1).mean() > accuracy
        low, high = (low, middle) if too_sure else (middle, high)
    return math.sqrt(low * high)
