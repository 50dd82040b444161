"""Give names to the clusters of a guide that has none.

A good guide's graph falls apart into the classes. Spreading a weak model's predictions over it still leaves
classes cut in two, each half with its own name. Spectral clustering finds them whole, and the model then has
only to say which is which.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.graph import Graph
from audoformer.core.guide import centred, logit_std, matching
from audoformer.core.propagation import clustered_probs
from audoformer.core.survey import Survey

_NEIGHBOURS = 10  # with fewer, a small piece of a class passes for a cluster
_LEAST_ROWS_A_CLASS = 20  # below this, classes do not stand out from such pieces
_FEWER_CUTS = 2 / 3  # the clusters count if they cut under this share of the edges that the labelling cuts
_STRENGTH = 1.5  # of a cluster's name, in standard deviations of the logits; a sure model overrules it
_K_MEANS_STEPS = 10


def with_named_clusters(survey: Survey, guide_share: float, logits: Tensor) -> Tensor:
    """The nodes' logits, led by the clusters if these fit the graph clearly better than the labelling."""
    count, classes = logits.shape
    if count < _LEAST_ROWS_A_CLASS * classes:
        return logits
    graph = survey.graph(guide_share)
    members = _spectral_clusters(survey.graph(guide_share, _NEIGHBOURS), classes)
    debiased = centred(logits - logits.mean(dim=0))
    debiased = debiased / logit_std(debiased)
    # A large cluster's vote is the surer, but it must not take the name of a small one.
    names = matching(members.T @ debiased / members.sum(dim=0).clamp(min=1).sqrt()[:, None])
    named = names[members.argmax(dim=1)]
    labels = clustered_probs(graph, logits, logits.new_full((classes,), 1 / classes)).argmax(dim=1)
    if 1 - graph.coherence(named) >= _FEWER_CUTS * (1 - graph.coherence(labels)):
        return logits
    return debiased + _STRENGTH * F.one_hot(named, classes)


def _spectral_clusters(graph: Graph, clusters: int) -> Tensor:
    """[N, clusters], one-hot: k-means on the leading eigenvectors, started from rows at right angles."""
    count = len(graph.neighbours)
    edges = graph.weights.new_zeros(count, count).scatter_(1, graph.neighbours, graph.weights)
    edges = edges + edges.T
    scale = edges.sum(dim=1).rsqrt()
    points = F.normalize(torch.linalg.eigh(scale[:, None] * edges * scale).eigenvectors[:, -clusters:])
    chosen, rest = [(points @ points.mean(dim=0)).argmax()], points
    for _ in range(clusters - 1):
        direction = F.normalize(rest[chosen[-1]], dim=0)
        rest = rest - (rest @ direction)[:, None] * direction
        chosen.append(rest.norm(dim=1).argmax())
    centroids = points[torch.stack(chosen)]
    for _ in range(_K_MEANS_STEPS):
        members = F.one_hot((points @ centroids.T).argmax(dim=1), clusters).to(points)
        centroids = F.normalize(members.T @ points)
    return members
