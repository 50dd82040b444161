"""The target's own structure: its embeddings on their principal axes, and each one's nearest others."""

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer_kernels.knn.graph import nearest_others

_AXES = 256
_ONE_SIDED = 0.2  # the weight of a neighbour that does not return the favour
_SPREADING_STEPS = 8


class Graph:
    def __init__(self, embeddings: Tensor, classes: int, neighbours: int, knn_backend: str) -> None:
        centred = embeddings - embeddings.mean(dim=0)
        variances, axes = torch.linalg.eigh(centred.T @ centred / len(embeddings))
        points = centred @ axes[:, -_AXES:]
        # A few directions, such as background and style, hold most of the variance and little of the class.
        self.whitened = F.normalize(points * (variances[-_AXES:] + variances.mean() + 1e-12).abs().rsqrt())
        # A class has to be able to supply its images' neighbours.
        k = min(neighbours, max(2, len(embeddings) // (2 * classes)), len(embeddings) - 1)
        similarity, self.neighbours = nearest_others(F.normalize(points), k, knn_backend)
        own = torch.arange(len(embeddings), device=embeddings.device)[:, None]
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
