"""The weight of each pair of rows. The biased, unbiased and class-conditional MMDs differ only in these.

Every loss here is `sum_ij W_ij (k(z_i, z_j) - k(z_i, z_i))` over the pooled rows `z = cat(x, y)`, where
`W = S S^T` within a group and 0 across groups. The off-diagonal weights sum to minus the estimator's diagonal
ones, so subtracting the constant changes nothing but removes the diagonal and most of the cancellation.

Nothing here makes the host wait for a GPU, and no shape depends on a tensor's values.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..transforms import require_non_negative


class PairWeights(NamedTuple):
    """`W` in factored form.

    The rows are sorted so that each group, which is a class, is one run. A row's place in that order is its
    "position", and these contiguous tensors are indexed by it.

    The default is the plain biased MMD: `S` is 1/n on `x` and -1/m on `y`.
    """

    coefficients: Tensor | None = None
    """`S`, of shape (N, R). Zero on rows that are not counted."""
    counted: Tensor | None = None
    """(N,) bool: the rows that enter the mean and the bandwidth. The others may hold NaN. None: all."""
    order: Tensor | None = None
    """(N,) int64: position p holds pooled row `order[p]`. None: row p."""
    group_starts: Tensor | None = None
    """(N,) int64, never decreasing: p pairs with `group_starts[p] <= q < group_ends[p]`. None: with all."""
    group_ends: Tensor | None = None
    """(N,) int64, never decreasing. Set exactly when `order` and `group_starts` are."""
    unbiased: bool = False
    """Whether the estimator leaves out the diagonal. A back end may subtract any other constant `c` from the
    off-diagonal kernel values, for accuracy, if it then adds `(k(z, z) - c) trace(W)` unless this is set."""


class Labels(NamedTuple):
    """Integer labels, from which a back end makes its `PairWeights` itself."""

    x: Tensor
    y: Tensor


def pair_weights(
    x: Tensor, y: Tensor, x_labels: Tensor | None, y_labels: Tensor | None, unbiased: bool, dtype: torch.dtype
) -> PairWeights:
    if x_labels is None or y_labels is None:
        return _unbiased(x.shape[0], y.shape[0], x.device, dtype) if unbiased else PairWeights()
    if x_labels.ndim == y_labels.ndim == 1:
        return _from_hard_labels(x_labels, y_labels, dtype)
    return _from_class_weights(x_labels, y_labels, dtype)


def plain_coefficients(n: int, m: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The `S` of the plain biased MMD, which `coefficients=None` stands for."""
    coefficients = torch.full((n + m, 1), 1 / n, device=device, dtype=dtype)
    coefficients[n:].fill_(-1 / m)
    return coefficients


def _unbiased(n: int, m: int, device: torch.device, dtype: torch.dtype) -> PairWeights:
    # The Cholesky factor of [[1/(n(n-1)), -1/(nm)], [-1/(nm), 1/(m(m-1))]].
    coefficients = torch.zeros((n + m, 2), device=device, dtype=dtype)
    coefficients[:n, 0].fill_(1 / math.sqrt(n * (n - 1)))
    coefficients[n:, 0].fill_(-math.sqrt((n - 1) / n) / m)
    coefficients[n:, 1].fill_(math.sqrt((n + m - 1) / (n * (m - 1))) / m)
    return PairWeights(coefficients, unbiased=True)


def _from_hard_labels(x_labels: Tensor, y_labels: Tensor, dtype: torch.dtype) -> PairWeights:
    labels, order = torch.cat([x_labels.long(), y_labels.long()]).sort(stable=True)
    starts = torch.searchsorted(labels, labels)
    ends = torch.searchsorted(labels, labels, right=True)
    from_x = order < x_labels.shape[0]
    x_rows_before = torch.nn.functional.pad(from_x.cumsum(0), (1, 0))
    x_count = x_rows_before.gather(0, ends) - x_rows_before.gather(0, starts)
    y_count = ends - starts - x_count

    counted = labels >= 0
    shared = counted & (torch.minimum(x_count, y_count) > 0)
    position = torch.arange(labels.shape[0], device=labels.device)
    classes = (shared & (starts == position)).sum().to(dtype)
    coefficients = torch.where(shared, classes.rsqrt() / torch.where(from_x, x_count, -y_count), 0)
    # A row with no partner on the other side becomes a group of one, which costs no work.
    starts = torch.where(shared, starts, position)
    ends = torch.where(shared, ends, position + 1)
    return PairWeights(coefficients[:, None], counted, order, starts, ends)


def _from_class_weights(x_labels: Tensor, y_labels: Tensor, dtype: torch.dtype) -> PairWeights:
    classes = (x_labels if x_labels.ndim == 2 else y_labels).shape[1]
    for side, labels in (("x", x_labels), ("y", y_labels)):
        if labels.ndim == 2:
            message = (
                f"the class weights in {side}_labels must not be negative: pass probabilities, not logits"
            )
            require_non_negative(labels, message)
    # A rounding error in a class's total biases all its weights, and the gradient, a difference of nearly
    # equal sums, magnifies that. So the totals are in float64, except on MPS, which has none.
    widest = dtype if x_labels.is_mps else torch.float64
    x_shares, x_counted, x_present = _class_shares(x_labels, classes, widest)
    y_shares, y_counted, y_present = _class_shares(y_labels, classes, widest)
    shared = (x_present & y_present).to(widest)
    coefficients = torch.cat([x_shares, -y_shares]) * (shared * shared.sum().clamp_min(1).rsqrt())
    return PairWeights(coefficients.to(dtype).contiguous(), torch.cat([x_counted, y_counted]))


def _class_shares(labels: Tensor, classes: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's share of each class, the rows that count, and the classes that are some row's argmax."""
    class_ids = torch.arange(classes, device=labels.device)
    if labels.ndim == 1:
        counted = labels >= 0
        is_argmax = labels.long()[:, None] == class_ids
        membership = is_argmax.to(dtype)
    else:
        membership = labels.detach().to(dtype)
        counted = (membership != 0).any(1)
        is_argmax = (membership.argmax(1, keepdim=True) == class_ids) & counted[:, None]
    totals = membership.sum(0)
    return membership / torch.where(totals == 0, 1, totals), counted, is_argmax.any(0)
