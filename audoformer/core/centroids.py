"""The paper's pseudo-labels: the nearest class centroid, or a vote of the neighbours for a hard image.

Centroids are found twice, among the classifier's features and among those of the auxiliary domain module
(ADM). An image is easy if both give it the same class, and hard otherwise.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.outputs import Outputs
from audoformer_kernels import knn_vote


def assign_to_centroids(
    features: Tensor, logits: Tensor, previous: Tensor | None = None, momentum: float = 0.0
) -> tuple[Tensor, Tensor]:
    """Each unit-length row's nearest class centroid (the paper's Equation 5), and the centroids.

    This is one step of k-means. It starts from the class means that `logits` give, moved by `momentum`
    towards the `previous` centroids.
    """
    soft_means = logits.softmax(dim=0).T @ features
    if previous is not None:
        soft_means = soft_means.lerp(previous, momentum)
    # A matrix product, not index_add, whose sums on a GPU differ from run to run.
    members = torch.zeros_like(logits).scatter_(1, _nearest(features, soft_means)[:, None], 1.0)
    counts = members.sum(dim=0)[:, None]
    centroids = torch.where(counts > 0, members.T @ features / counts.clamp(min=1), soft_means)
    return _nearest(features, centroids), centroids


def _nearest(features: Tensor, centroids: Tensor) -> Tensor:
    return (features @ F.normalize(centroids).T).argmax(dim=1)


class PseudoLabels(NamedTuple):
    labels: Tensor
    easy: Tensor
    """True where the classifier's centroids and the ADM's agree."""


@dataclass(frozen=True)
class CentroidLabeller:
    """Call it with the model's outputs for the whole target, each time that training needs new labels."""

    momentum: float
    neighbours: int
    temperature: float
    knn_backend: str
    centroids: dict[str, Tensor] = field(default_factory=dict)
    """The "main" and the "auxiliary" centroids of the last call."""

    def second_opinion(self, banks: Outputs) -> Tensor:
        """Centroid labels in the ADM's space or, where no ADM ran, in the classifier's."""
        if banks.aux_features is None:
            return self._assign("main", banks.features, banks.logits)
        return self._assign("auxiliary", *banks.auxiliary)

    def _assign(self, space: str, features: Tensor, logits: Tensor) -> Tensor:
        previous = self.centroids.get(space)
        labels, self.centroids[space] = assign_to_centroids(features, logits, previous, self.momentum)
        return labels

    def __call__(self, banks: Outputs) -> PseudoLabels:
        labels = self._assign("main", banks.features, banks.logits)
        easy = labels == self.second_opinion(banks)
        votes = knn_vote(
            banks.features[~easy],
            banks.features,
            labels.where(easy, -1),
            banks.logits.shape[1],
            k=self.neighbours,
            temperature=self.temperature,
            backend=self.knn_backend,
        )
        # If there is no easy image to vote, a hard one keeps its own label.
        labels[~easy] = votes.where(votes >= 0, labels[~easy])
        return PseudoLabels(labels, easy)
