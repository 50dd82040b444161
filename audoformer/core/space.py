"""One encoder's view of the target: its embeddings on their principal axes, and their neighbour graph."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer_kernels.knn.graph import neighbour_graph

NEIGHBOURS = 8
_AXES = 256  # the others hold little but noise
_TINY = 1e-12


class Axes(NamedTuple):
    """Principal axes, scaled so that the embeddings' own unit makes no difference."""

    mean: Tensor
    directions: Tensor
    """[width, axes]"""
    variances: Tensor

    def coordinates(self, embeddings: Tensor) -> Tensor:
        return (embeddings - self.mean) @ self.directions


def eigendecomposition(symmetric: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues of a covariance or Gram matrix in ascending order, and its eigenvectors as columns.

    Repeated images make such a matrix singular. cuSOLVER can fail on that in fp32, so it is solved in
    float64 on the CPU. Negative eigenvalues can only come from rounding, and are returned as 0.
    """
    values, vectors = torch.linalg.eigh(symmetric.cpu().double())
    return values.clamp(min=0).to(symmetric), vectors.to(symmetric)


def principal_axes(embeddings: Tensor) -> Axes:
    (count, width), mean = embeddings.shape, embeddings.mean(dim=0)
    centred = embeddings - mean
    # Identical rows differ from their mean by its rounding, which must not be blown up.
    unit = (centred.var(dim=0, correction=0).sum() + 1e-8 * mean.square().sum() + _TINY).sqrt()
    unit = unit / min(width, 2 * _AXES) ** 0.5
    centred /= unit
    if count < width:  # the smaller of the two matrices has the same spectrum
        variances, scores = eigendecomposition(centred @ centred.T / count)
        directions = F.normalize(centred.T @ scores[:, -_AXES:], dim=0) * (variances[-_AXES:] > 1e-3)
    else:
        variances, directions = eigendecomposition(centred.T @ centred / count)
    return Axes(mean, directions[:, -_AXES:] / unit, variances[-_AXES:])


@dataclass
class EmbeddingSpace:
    coordinates: Tensor
    variances: Tensor
    neighbours: Tensor
    """[N, k] rows, the nearest first."""
    similarities: Tensor

    @classmethod
    def of(cls, coordinates: Tensor, variances: Tensor, neighbours: int, knn: str) -> "EmbeddingSpace":
        if len(coordinates) == 1:
            alone = coordinates.new_ones(1, 1)
            return cls(coordinates, variances, 0 * alone.long(), alone)
        k = min(neighbours, len(coordinates) - 1)
        similarities, rows, _ = neighbour_graph(F.normalize(coordinates), k, knn)
        return cls(coordinates, variances, rows, similarities)

    @cached_property
    def points(self) -> Tensor:
        return F.normalize(self.coordinates)

    @cached_property
    def whitened(self) -> Tensor:
        """A few directions, such as style, hold most of the variance and little of the class."""
        return F.normalize(self.coordinates * (self.variances + 1).rsqrt())

    @cached_property
    def mutual(self) -> Tensor:
        """1 for a neighbour that has this row among its own."""
        own = torch.arange(len(self.neighbours), device=self.neighbours.device)[:, None]
        return torch.stack(
            [(self.neighbours[rows] == own).any(dim=1) for rows in self.neighbours.T], 1
        ).float()

    @cached_property
    def weights(self) -> Tensor:
        rank = torch.arange(self.neighbours.shape[1], device=self.neighbours.device)
        return F.normalize(self.similarities.clamp(min=1e-3) * (1 + 4 * self.mutual) / (3 + rank), p=1)

    def from_neighbours(self, values: Tensor) -> Tensor:
        """Each row's weighted mean over its neighbours."""
        return F.embedding_bag(self.neighbours, values, mode="sum", per_sample_weights=self.weights)

    def propagate(self, values: Tensor, steps: int = 4) -> Tensor:
        """Label propagation (Zhou et al., 2004): F <- 0.8 W F + 0.2 Y."""
        spread = values
        for _ in range(steps):
            spread = self.from_neighbours(spread).lerp_(values, 0.2)
        return spread

    def coherence(self, labels: Tensor) -> Tensor:
        """How often neighbours share a label: 0 by chance and 1 always (Cohen's kappa)."""
        agreement = (self.weights * (labels[self.neighbours] == labels[:, None])).sum() / len(labels)
        chance = (labels.bincount() / len(labels)).square().sum()
        return (agreement - chance) / (1 - chance).clamp(min=1e-3)


def centroid_cosines(points: Tensor, probs: Tensor) -> Tensor:
    """[N, classes], for unit rows. A row is left out of the centroids that it is compared with."""
    sums = probs.T @ points
    products = points @ sums.T
    lengths = sums.square().sum(dim=1) - probs * (2 * products - probs)
    return products.sub_(probs).mul_(lengths.clamp_(min=0).add_(0.01).rsqrt_())


Space = EmbeddingSpace  # its name in an Adapter that was pickled at format 3
