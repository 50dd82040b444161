"""Pseudo-labels from dynamic centroids in two spaces, and a neighbour vote where the two disagree."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.model.network import Outputs
from audoformer_kernels import knn_vote


class DynamicCentroids:
    """One space's class centroids (Equation 5), carried from refresh to refresh."""

    def __init__(self, momentum: float) -> None:
        self.momentum = momentum
        self.centroids: Tensor | None = None

    def assign(self, features: Tensor, logits: Tensor) -> Tensor:
        """Update the centroids from unit-length features, and return each row's nearest."""
        weighted = logits.softmax(dim=0).T @ features
        if self.centroids is not None:
            weighted = weighted.lerp(self.centroids, self.momentum)
        first = _nearest(features, weighted)
        # A matrix product, not index_add, whose sums on a GPU differ from run to run.
        members = torch.zeros_like(logits).scatter_(1, first[:, None], 1.0)
        counts = members.sum(dim=0)[:, None]
        self.centroids = torch.where(counts > 0, members.T @ features / counts.clamp(min=1), weighted)
        return _nearest(features, self.centroids)


def _nearest(features: Tensor, centroids: Tensor) -> Tensor:
    return (features @ F.normalize(centroids).T).argmax(dim=1)


class PseudoLabels(NamedTuple):
    labels: Tensor
    easy: Tensor
    """True where the two spaces agree."""


class Labeller:
    def __init__(self, momentum: float, neighbours: int, temperature: float, knn_backend: str) -> None:
        self.main = DynamicCentroids(momentum)
        self.auxiliary = DynamicCentroids(momentum)
        self.neighbours = neighbours
        self.temperature = temperature
        self.knn_backend = knn_backend

    def __call__(self, banks: Outputs) -> PseudoLabels:
        labels = self.main.assign(banks.features, banks.logits)
        easy = labels == self.auxiliary.assign(banks.aux_features, banks.aux_logits)
        votes = knn_vote(
            banks.features[~easy],
            banks.features,
            labels.where(easy, -1),
            banks.logits.shape[1],
            k=self.neighbours,
            temperature=self.temperature,
            backend=self.knn_backend,
        )
        # With no easy image to ask, a hard one keeps its own label.
        labels[~easy] = votes.where(votes >= 0, labels[~easy])
        return PseudoLabels(labels, easy)
