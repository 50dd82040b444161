"""The MMD as people write it without a fused kernel. Each gives the value that ours does."""

import torch
from torch import Tensor

OCTAVES = (0.25, 0.5, 1.0, 2.0, 4.0)


def mean_squared_distance(rows: Tensor) -> Tensor:
    return 2 * rows.detach().var(0).sum()


def broadcast_form(x: Tensor, y: Tensor) -> Tensor:
    rows = torch.cat([x, y])
    distances = ((rows[:, None] - rows[None]) ** 2).sum(2)
    return _from_distances(distances, len(x), distances.detach().sum() / (len(rows) * (len(rows) - 1)))


def matmul_form(x: Tensor, y: Tensor, bandwidth: Tensor | None = None) -> Tensor:
    rows = torch.cat([x, y])
    norms = rows.square().sum(1)
    distances = torch.addmm(norms[:, None] + norms, rows, rows.T, alpha=-2)
    return _from_distances(distances, len(x), mean_squared_distance(rows) if bandwidth is None else bandwidth)


def class_loop(x: Tensor, x_labels: Tensor, y: Tensor, y_labels: Tensor) -> Tensor:
    bandwidth = mean_squared_distance(torch.cat([x, y]))
    shared = sorted(set(x_labels.tolist()) & set(y_labels.tolist()))
    losses = [matmul_form(x[x_labels == label], y[y_labels == label], bandwidth) for label in shared]
    return torch.stack(losses).mean()


def keops_form(x: Tensor, y: Tensor) -> Tensor:
    from pykeops.torch import LazyTensor

    rows = torch.cat([x, y])
    signs = _signs(len(x), len(y), rows)[:, None]
    scaled = rows * mean_squared_distance(rows).rsqrt()
    # By symmetry the gradient is twice that through one argument, which saves KeOps a reduction.
    distances = LazyTensor(scaled[:, None]).sqdist(LazyTensor(scaled.detach()[None]))
    first, *others = ((distances * (-1 / octave)).exp() for octave in OCTAVES)
    loss = (signs * (sum(others, first) @ signs)).sum() / len(OCTAVES)
    return 2 * loss - loss.detach()


def _from_distances(distances: Tensor, n: int, bandwidth: Tensor) -> Tensor:
    first, *others = (torch.exp(distances * (-1 / octave / bandwidth)) for octave in OCTAVES)
    # Two matrix-vector products cost less than the means of four slices, above all in the backward pass.
    signs = _signs(n, len(distances) - n, distances)
    return signs @ (sum(others, first) @ signs) / len(OCTAVES)


def _signs(n: int, m: int, like: Tensor) -> Tensor:
    return torch.cat([like.new_full((n,), 1 / n), like.new_full((m,), -1 / m)])
