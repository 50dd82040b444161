"""Clustered embeddings under a linear head that has met a shift."""

import torch
from torch import Tensor

CLASSES, WIDTH, EACH = 8, 96, 40


def shifted(noise=1.0, shift=0.5, seed=0):
    """Embeddings, a function from embeddings to logits, and the truth, in the order of the classes."""
    random = torch.Generator().manual_seed(seed)
    means, truth = torch.randn(CLASSES, WIDTH, generator=random), torch.arange(CLASSES * EACH) // EACH
    embeddings = 1 + means[truth] + noise * torch.randn(len(truth), WIDTH, generator=random)
    weight = (means + 3 * torch.randn(CLASSES, WIDTH, generator=random)).T / 40
    bias = shift * torch.randn(CLASSES, generator=random) - weight.sum(dim=0)
    return embeddings, lambda rows: rows @ weight + bias, truth


def accuracy(scores: Tensor, truth: Tensor) -> float:
    return 100 * float((scores.argmax(dim=1) == truth).float().mean())
