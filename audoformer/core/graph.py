"""The target's own structure: its embeddings on their principal axes, and each one's nearest others."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer_kernels.knn.graph import nearest_others

_AXES = 256  # the others hold little but noise, and would slow the search
_ONE_SIDED = 0.2  # the weight of a neighbour that does not return the favour
_SPREADING_STEPS = 8  # more reach across classes, in all but large targets


class Projection(NamedTuple):
    """Centred embeddings on their principal axes, at unit length."""

    points: Tensor
    whitened: Tensor


def on_principal_axes(embeddings: Tensor) -> Projection:
    count, width = embeddings.shape
    centred = embeddings - embeddings.mean(dim=0)
    if count < width:  # the smaller of the two matrices has the same spectrum
        variances, scores = torch.linalg.eigh(centred @ centred.T / count)
        points = scores[:, -_AXES:] * (count * variances[-_AXES:]).clamp(min=0).sqrt()
    else:
        variances, axes = torch.linalg.eigh(centred.T @ centred / count)
        points = centred @ axes[:, -_AXES:]
    # A few directions, such as background and style, hold most of the variance and little of the class.
    whitened = points * (variances[-_AXES:] + variances.sum() / width + 1e-12).abs().rsqrt()
    return Projection(F.normalize(points), F.normalize(whitened))


class Graph:
    def __init__(
        self,
        embeddings: Tensor | Sequence[Tensor | Projection],
        classes: int,
        neighbours: int,
        knn_backend: str,
        space_weights: Sequence[float] | None = None,
    ) -> None:
        """Over several spaces of embeddings, two images' similarity is the weighted mean of their cosines."""
        spaces = [embeddings] if isinstance(embeddings, Tensor) else list(embeddings)
        projections = [on_principal_axes(space) if isinstance(space, Tensor) else space for space in spaces]
        shares = space_weights or [1.0] * len(spaces)
        roots = [(share / sum(shares)) ** 0.5 for share in shares]
        self.points, self.whitened = (
            torch.cat([root * part for root, part in zip(roots, parts, strict=True)], dim=1)
            for parts in zip(*projections, strict=True)
        )
        self._settings, count = (classes, neighbours, knn_backend), len(self.points)
        own = torch.arange(count, device=self.points.device)[:, None]
        if count == 1:
            self.neighbours, self.weights = own, self.points.new_ones(1, 1)
            return
        # A class has to be able to supply its images' neighbours.
        k = min(neighbours, max(2, count // (2 * classes)), count - 1)
        similarity, self.neighbours = nearest_others(self.points, k, knn_backend)
        mutual = torch.stack([(self.neighbours[column] == own).any(dim=1) for column in self.neighbours.T], 1)
        self.weights = similarity.clamp(min=1e-6) * torch.where(mutual, 1.0, _ONE_SIDED)

    def among(self, rows: Tensor) -> "Graph":
        """A new graph, of these images alone."""
        return Graph([Projection(self.points[rows], self.whitened[rows])], *self._settings)

    def propagate(self, probs: Tensor, share: float) -> Tensor:
        """Each image takes about `share` of its probs from its neighbours; an isolated one takes less."""
        pull = self.weights.sum(dim=1, keepdim=True)
        own = pull.mean() * (1 - share) / share
        weights, kept, propagated = self.weights / (pull + own), probs * own / (pull + own), probs
        for _ in range(_SPREADING_STEPS):
            propagated = F.embedding_bag(self.neighbours, propagated, mode="sum", per_sample_weights=weights)
            propagated += kept
        return propagated

    def agreement(self, labels: Tensor) -> float:
        """How often neighbours share a label."""
        return float((self.weights * (labels[self.neighbours] == labels[:, None])).sum() / self.weights.sum())

    def coherence(self, labels: Tensor) -> float:
        """The same beyond chance: 0 by chance, 1 always (Cohen's kappa)."""
        chance = float((labels.bincount() / len(labels)).square().sum())
        return (self.agreement(labels) - chance) / max(1 - chance, 1e-6)
