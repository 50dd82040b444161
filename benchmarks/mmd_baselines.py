"""The MMD as people write it without a fused kernel. Each gives the value that ours does."""

from collections.abc import Callable

import torch
from torch import Tensor

OCTAVES = (0.25, 0.5, 1.0, 2.0, 4.0)


def mean_squared_distance(rows: Tensor) -> Tensor:
    centred = rows.detach() - rows.detach().mean(0)  # `var` down the columns is several times slower
    return 2 * centred.square().sum() / (len(rows) - 1)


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


def masked_form(x: Tensor, x_labels: Tensor, y: Tensor, y_labels: Tensor) -> Tensor:
    """Every pair, weighted by a mask of equal labels: fixed shapes. Rows of `y` are all labelled."""
    bandwidth = _labelled_bandwidth(x, x_labels, y)
    same_xx, same_xy, same_yy = (
        (first[:, None] == second).float()
        for first, second in ((x_labels, x_labels), (x_labels, y_labels), (y_labels, y_labels))
    )
    x_shares, y_shares = (same_xy.sum(1) > 0) / same_xx.sum(1), (same_xy.sum(0) > 0) / same_yy.sum(1)

    # In three blocks, so that the largest has no backward pass if `y` needs no gradient.
    def block(a: Tensor, b: Tensor, same: Tensor, left: Tensor, right: Tensor) -> Tensor:
        distances = torch.addmm(a.square().sum(1)[:, None] + b.square().sum(1), a, b.T, alpha=-2)
        return left @ (_kernel(distances, bandwidth) * same) @ right

    within = block(x, x, same_xx, x_shares, x_shares) + block(y, y, same_yy, y_shares, y_shares)
    return (within - 2 * block(x, y, same_xy, x_shares, y_shares)) / x_shares.sum() / len(OCTAVES)


def padded_pairs(x: Tensor, y: Tensor, x_labels: Tensor, slots: Tensor, signs: Tensor) -> Tensor:
    """`slots` and `signs` are [classes, longest]: each class's pooled rows, and their weights."""
    rows = torch.cat([x, y]).index_select(0, slots.flatten()).unflatten(0, slots.shape)
    norms = rows.square().sum(2)
    distances = torch.baddbmm(norms[:, :, None] + norms[:, None], rows, rows.mT, alpha=-2)
    kernel = _kernel(distances, _labelled_bandwidth(x, x_labels, y))
    return (signs[:, :, None] * kernel * signs[:, None]).sum() / len(slots) / len(OCTAVES)


def padded_form(
    x: Tensor, x_labels: Tensor, y: Tensor, y_labels: Tensor, pairs: Callable[..., Tensor] = padded_pairs
) -> Tensor:
    """The shared classes, padded to one length, in one batched product. The shapes depend on the labels."""
    labels = torch.cat([x_labels, y_labels])
    classes = int(labels.max()) + 2
    x_counts, y_counts = ((side + 1).bincount(minlength=classes) for side in (x_labels, y_labels))
    counts = x_counts + y_counts
    shared = (x_counts * y_counts).nonzero()[:, 0]
    starts, x_counts, y_counts = (
        part[shared, None] for part in (counts.cumsum(0) - counts, x_counts, y_counts)
    )
    place = torch.arange(int(counts[shared].max()), device=x.device)
    slots = labels.argsort(stable=True)[(starts + place).clamp(max=len(labels) - 1)]
    signs = torch.where(place < x_counts, 1 / x_counts, -1 / y_counts) * (place < x_counts + y_counts)
    return pairs(x, y, x_labels, slots, signs)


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


def _labelled_bandwidth(x: Tensor, x_labels: Tensor, y: Tensor) -> Tensor:
    kept, y = x.detach() * (x_labels >= 0)[:, None], y.detach()
    count, total = (x_labels >= 0).sum() + len(y), kept.sum(0) + y.sum(0)
    return 2 * (kept.square().sum() + y.square().sum() - total.square().sum() / count) / (count - 1)


def _kernel(distances: Tensor, bandwidth: Tensor) -> Tensor:
    """One exponential and four squarings, as in our kernel."""
    power = total = torch.exp(distances * (-1 / OCTAVES[-1] / bandwidth))
    for _ in OCTAVES[1:]:
        power = power * power
        total = total + power
    return total


def _from_distances(distances: Tensor, n: int, bandwidth: Tensor) -> Tensor:
    # Two matrix-vector products cost less than the means of four slices, above all in the backward pass.
    signs = _signs(n, len(distances) - n, distances)
    return signs @ (_kernel(distances, bandwidth) @ signs) / len(OCTAVES)


def _signs(n: int, m: int, like: Tensor) -> Tensor:
    return torch.cat([like.new_full((n,), 1 / n), like.new_full((m,), -1 / m)])
