"""One encoder's embeddings of the target, on their principal axes, with their neighbour graph."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer_kernels.knn.graph import nearest_others

NEIGHBOURS = 8
_AXES = 256  # the others hold little but noise


class Axes(NamedTuple):
    """Principal axes, scaled so that the embeddings' own unit makes no difference."""

    mean: Tensor
    directions: Tensor
    """[width, axes]"""
    variances: Tensor
    """Of the coordinates, in ascending order."""

    def coordinates(self, embeddings: Tensor) -> Tensor:
        return (embeddings - self.mean) @ self.directions


def eigendecomposition(symmetric: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues of a covariance or Gram matrix in ascending order, and its eigenvectors as columns.

    Repeated images make such a matrix singular. cuSOLVER can fail on that in fp32, so it is solved in
    float64 on the CPU. Negative eigenvalues can only come from rounding, and are returned as 0.
    """
    values, vectors = torch.linalg.eigh(symmetric.cpu().double())
    return values.clamp(min=0).to(symmetric), vectors.to(symmetric)


def _unit(embeddings: Tensor) -> Tensor:
    """The length that counts as 1 on the principal axes, which gives a typical axis a variance near 1."""
    variances, mean = torch.var_mean(embeddings, dim=0, correction=0)
    # Identical rows differ from their mean by its rounding, which must not be magnified.
    total_variance = variances.sum() + 1e-8 * mean.square().sum() + 1e-12
    return (total_variance / min(embeddings.shape[1], 2 * _AXES)).sqrt()


def principal_axes(embeddings: Tensor) -> Axes:
    """The axes of the largest variance."""
    count, width = embeddings.shape
    mean = embeddings.mean(dim=0)
    unit = _unit(embeddings)
    centred = (embeddings - mean).div_(unit)
    if count >= width:
        variances, directions = eigendecomposition(centred.T @ centred / count)
        return Axes(mean, directions[:, -_AXES:] / unit, variances[-_AXES:])
    # With few rows the Gram matrix is smaller than the covariance, and has the same eigenvalues.
    variances, row_weights = eigendecomposition(centred @ centred.T / count)
    directions = F.normalize(centred.T @ row_weights[:, -_AXES:], dim=0)
    is_more_than_rounding = variances[-_AXES:] > 1e-3
    return Axes(mean, directions * is_more_than_rounding / unit, variances[-_AXES:])


@dataclass
class EmbeddingSpace:
    coordinates: Tensor
    """[N, axes]"""
    variances: Tensor
    neighbours: Tensor
    """[N, k]: each row's nearest other rows, the nearest first."""
    similarities: Tensor
    """[N, k]: the cosines to those neighbours."""

    @classmethod
    def of(cls, coordinates: Tensor, variances: Tensor, neighbours: int, knn: str) -> "EmbeddingSpace":
        """Find the neighbours with the back end `knn`. A lone row is its own neighbour."""
        if len(coordinates) == 1:
            itself = coordinates.new_zeros(1, 1, dtype=torch.long)
            return cls(coordinates, variances, itself, coordinates.new_ones(1, 1))
        k = min(neighbours, len(coordinates) - 1)
        similarities, rows = nearest_others(F.normalize(coordinates), k, knn)
        return cls(coordinates, variances, rows, similarities)

    @cached_property
    def points(self) -> Tensor:
        """The coordinates, as rows of unit length."""
        return F.normalize(self.coordinates)

    @cached_property
    def whitened(self) -> Tensor:
        """Rows of unit length in which the largest axes are damped, since those often hold only style."""
        return F.normalize(self.coordinates * (self.variances + 1).rsqrt())

    @cached_property
    def mutual(self) -> Tensor:
        """[N, k]: 1 where a row is also among its neighbour's neighbours, and 0 elsewhere."""
        own = torch.arange(len(self.neighbours), device=self.neighbours.device)[:, None]
        by_rank = [(self.neighbours[rows] == own).any(dim=1) for rows in self.neighbours.T]
        return torch.stack(by_rank, dim=1).float()

    @cached_property
    def weights(self) -> Tensor:
        """[N, k]: the edges' weights, which favour near and mutual neighbours and sum to 1 in each row."""
        rank = torch.arange(self.neighbours.shape[1], device=self.neighbours.device)
        return F.normalize(self.similarities.clamp(min=1e-3) * (1 + 4 * self.mutual) / (3 + rank), p=1)

    def from_neighbours(self, values: Tensor) -> Tensor:
        """Each row's weighted mean of its neighbours' `values`."""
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
    """The [N, classes] cosines of unit-length rows to the class centroids that `probs` give.

    A row is left out of the centroids that it is compared with.
    """
    sums = probs.T @ points
    products = points @ sums.T
    # Without row x of weight p, a centroid s becomes s - p x. Expand its product with x, and its length.
    squared_lengths = sums.square().sum(dim=1) - probs * (2 * products - probs)
    return products.sub_(probs).mul_(squared_lengths.clamp_(min=0).add_(0.01).rsqrt_())
