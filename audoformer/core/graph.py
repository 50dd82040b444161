"""The target's own structure: its embeddings on their principal axes, and each one's nearest others."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.tiles import by_rows, is_large, product, tiles, total
from audoformer_kernels.knn.graph import neighbour_graph

AXES = 256  # the others hold little but noise, and would slow the search
_ONE_SIDED = 0.2  # the weight of a neighbour that does not return the favour
_SPREADING_STEPS = 8  # more reach across classes, in all but large targets
_COLUMNS_AT_ONCE = 64  # of a large target, in spreading


class Projection(NamedTuple):
    """Centred embeddings on their principal axes, at unit length."""

    points: Tensor
    whitened: Tensor


def on_principal_axes(embeddings: Tensor) -> Projection:
    (count, width), mean = embeddings.shape, embeddings.mean(dim=0)
    if count < width:  # the smaller of the two matrices has the same spectrum
        centred = embeddings - mean
        variances, scores = torch.linalg.eigh(centred @ centred.T / count)
        points = scores[:, -AXES:] * (count * variances[-AXES:]).clamp(min=0).sqrt()
    else:
        variances, axes = torch.linalg.eigh(total(lambda rows: _gram(rows - mean), embeddings) / count)
        points = by_rows(lambda rows: product(rows - mean, axes[:, -AXES:]), embeddings)
    # A few directions, such as background and style, hold most of the variance and little of the class.
    whitened = points * (variances[-AXES:] + variances.sum() / width + 1e-12).abs().rsqrt()
    return Projection(*(by_rows(F.normalize, part, out=part) for part in (points, whitened)))


def _gram(rows: Tensor) -> Tensor:
    return rows.T @ rows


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

        def joined(*parts: Tensor) -> Tensor:
            return torch.cat([root * part for root, part in zip(roots, parts, strict=True)], dim=1)

        self.points, self.whitened = (
            parts[0] if len(parts) == 1 else by_rows(joined, *parts)
            for parts in zip(*projections, strict=True)
        )
        self.recall: float | None = None
        """Where the search was approximate, the share of a sample's true neighbours that it found."""
        self._settings, count = (classes, neighbours, knn_backend), len(self.points)
        own = torch.arange(count, device=self.points.device)[:, None]
        if count == 1:
            self.neighbours, self.weights = own, self.points.new_ones(1, 1)
            return
        # A class has to be able to supply its images' neighbours.
        k = min(neighbours, max(2, count // (2 * classes)), count - 1)
        similarity, self.neighbours, self.recall = neighbour_graph(self.points, k, knn_backend)
        mutual = torch.stack([(self.neighbours[column] == own).any(dim=1) for column in self.neighbours.T], 1)
        self.weights = similarity.clamp(min=1e-6) * torch.where(mutual, 1.0, _ONE_SIDED)

    def among(self, rows: Tensor) -> "Graph":
        """A new graph, of these images alone."""
        return Graph([Projection(self.points[rows], self.whitened[rows])], *self._settings)

    def propagate(self, probs: Tensor, share: float, *, in_place: bool = False) -> Tensor:
        """Each image takes about `share` of its probs from its neighbours; an isolated one takes less."""
        pull = self.weights.sum(dim=1, keepdim=True)
        own = pull.mean() * (1 - share) / share
        weights, own_weights = self.weights / (pull + own), own / (pull + own)
        result = probs if in_place else probs.clone()
        width = min(_COLUMNS_AT_ONCE, probs.shape[1]) if is_large(probs) else probs.shape[1]
        buffers = probs.new_empty(3, len(probs) * width)
        for columns in result.split(width, dim=1):
            kept, old, new = buffers[:, : columns.numel()].view(3, *columns.shape)
            torch.mul(old.copy_(columns), own_weights, out=kept)
            for _ in range(_SPREADING_STEPS):
                for neighbours, shares, base, out in tiles(self.neighbours, weights, kept, new):
                    torch.add(
                        F.embedding_bag(neighbours, old, mode="sum", per_sample_weights=shares), base, out=out
                    )
                old, new = new, old
            columns.copy_(old)
        return result

    def agreement(self, labels: Tensor) -> float:
        """How often neighbours share a label."""
        return float((self.weights * (labels[self.neighbours] == labels[:, None])).sum() / self.weights.sum())

    def coherence(self, labels: Tensor) -> float:
        """The same beyond chance: 0 by chance, 1 always (Cohen's kappa)."""
        chance = float((labels.bincount() / len(labels)).square().sum())
        return (self.agreement(labels) - chance) / max(1 - chance, 1e-6)
