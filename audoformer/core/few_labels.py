"""Let a few true labels correct the images that are like them.

Clamped in the graph, a label reaches only its neighbours. But a model's mistakes come by the cluster, so
what it gets wrong on the labelled images is regressed on the embeddings, and corrected everywhere. Where it
is right, and in classes that have no label, it stays as it is.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.graph import Graph

_SPREAD = 0.85  # the share of an image's features that comes from its neighbours
_RIDGE = 0.3  # on features of unit length
_STRENGTH = 5.0  # turns a correction to a probability into one to a logit


def corrected(graph: Graph, logits: Tensor, given: Tensor) -> Tensor:
    """`given` holds the true labels, and -1 for the other images."""
    labelled = given >= 0
    features = F.normalize(graph.propagate(graph.whitened, _SPREAD))
    features = F.normalize(features - features.mean(dim=0))
    errors = F.one_hot(given[labelled], logits.shape[1]) - logits[labelled].softmax(dim=1)
    known = features[labelled]
    ridge = _RIDGE * torch.eye(known.shape[1], device=known.device)
    return logits + _STRENGTH * features @ torch.linalg.solve(known.T @ known + ridge, known.T @ errors)
