"""The target's own structure: its embeddings on their principal axes, and each one's nearest others."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer_kernels.knn.graph import nearest_others

_AXES = 256
_ONE_SIDED = 0.2  # the weight of a neighbour that does not return the favour
_SPREADING_STEPS = 8


class Graph:
    def __init__(
        self,
        embeddings: Tensor | Sequence[Tensor],
        classes: int,
        neighbours: int,
        knn_backend: str,
        space_weights: Sequence[float] | None = None,
    ) -> None:
        """Over several spaces of embeddings, two images' similarity is the weighted mean of their cosines."""
        spaces = [embeddings] if isinstance(embeddings, Tensor) else list(embeddings)
        shares = space_weights or [1.0] * len(spaces)
        roots = [(share / sum(shares)) ** 0.5 for share in shares]
        points, self.whitened = (
            torch.cat([root * part for root, part in zip(roots, parts, strict=True)], dim=1)
            for parts in zip(*map(_on_principal_axes, spaces), strict=True)
        )
        # A class has to be able to supply its images' neighbours.
        k = min(neighbours, max(2, len(points) // (2 * classes)), len(points) - 1)
        similarity, self.neighbours = nearest_others(points, k, knn_backend)
        own = torch.arange(len(points), device=points.device)[:, None]
        mutual = torch.stack([(self.neighbours[column] == own).any(dim=1) for column in self.neighbours.T], 1)
        self.weights = similarity.clamp(min=1e-6) * torch.where(mutual, 1.0, _ONE_SIDED)

    def propagate(self, probs: Tensor, share: float) -> Tensor:
        """Each image takes about `share` of its probs from its neighbours; an isolated one takes less."""
        pull = self.weights.sum(dim=1, keepdim=True)
        own = pull.mean() * (1 - share) / share
        weights, kept, spread = self.weights / (pull + own), probs * own / (pull + own), probs
        for _ in range(_SPREADING_STEPS):
            spread = kept + F.embedding_bag(self.neighbours, spread, mode="sum", per_sample_weights=weights)
        return spread

    def coherence(self, labels: Tensor) -> float:
        """How often neighbours share a label: 0 by chance, 1 always (Cohen's kappa)."""
        same = (self.weights * (labels[self.neighbours] == labels[:, None])).sum() / self.weights.sum()
        chance = (labels.bincount() / len(labels)).square().sum()
        return float((same - chance) / (1 - chance).clamp(min=1e-6))


def _on_principal_axes(embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """The rows at unit length, as they are and partly whitened."""
    centred = embeddings - embeddings.mean(dim=0)
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(embeddings))
    points = centred @ axes[:, -_AXES:]
    # A few directions, such as background and style, hold most of the variance and little of the class.
    whitened = points * (variances[-_AXES:] + variances.mean() + 1e-12).abs().rsqrt()
    return F.normalize(points), F.normalize(whitened)
