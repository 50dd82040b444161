"""Let a few true labels correct the images that are like them.

Clamped in the graph, a label reaches only its neighbours. But a model's mistakes come by the cluster, so
what it gets wrong on the labelled images is regressed on the embeddings, and corrected everywhere. Where it
is right, and in classes that have no label, it stays as it is. A probe on the labels alone then has a vote:
it knows how common the classes are, and owes nothing to the model's head.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.graph import Graph

_SPREAD = 0.85  # the share of an image's features that comes from its neighbours
_RIDGE = 0.3  # on features of unit length
_LABELS_A_CLASS = 3  # at which the probe's vote counts half as much as the labelling's
_COVERED = 0.7  # the share of the images that the labelled classes must hold for the probe's full vote
_STRENGTH = 5.0  # turns a correction to a probability into one to a logit


def corrected(graph: Graph, logits: Tensor, given: Tensor) -> Tensor:
    """`given` holds the true labels, and -1 for the other images."""
    labelled = given >= 0
    features = F.normalize(graph.propagate(graph.whitened, _SPREAD))
    errors = F.one_hot(given[labelled], logits.shape[1]) - logits[labelled].softmax(dim=1)
    return logits + _STRENGTH * _regressed(F.normalize(features - features.mean(dim=0)), labelled, errors)


def probe_votes(graph: Graph, logits: Tensor, given: Tensor) -> Tensor:
    """[N, classes], to be added to the labelling's probs."""
    labelled, classes = given >= 0, logits.shape[1]
    targets = F.one_hot(given[labelled], classes).to(logits)
    shares = targets.mean(dim=0)
    probs = shares + _regressed(
        F.normalize(graph.propagate(graph.points, _SPREAD)), labelled, targets - shares
    )
    # Labels of a few classes alone were chosen, not drawn, and say nothing of the others.
    covered = float((shares > 0)[logits.argmax(dim=1)].float().mean())
    return probs * min(1, covered / _COVERED) ** 2 * len(targets) / (len(targets) + _LABELS_A_CLASS * classes)


def _regressed(features: Tensor, labelled: Tensor, targets: Tensor) -> Tensor:
    """Every row's estimate, by ridge regression on the labelled rows."""
    known = features[labelled]
    ridge = _RIDGE * torch.eye(known.shape[1], device=known.device)
    estimates: Tensor = features @ torch.linalg.solve(known.T @ known + ridge, known.T @ targets)
    return estimates
