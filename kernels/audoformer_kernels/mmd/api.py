"""The public MMD functions."""

import torch
from torch import Tensor

from ..transforms import is_transformed, refuse_tangents
from . import reference
from .arguments import Numbers, check_labels, check_rows, kernel_vectors
from .backends import check_backend
from .op import fused_loss
from .pair_weights import pair_weights


def mk_mmd(
    x: Tensor,
    y: Tensor,
    *,
    bandwidths: Numbers | None = None,
    weights: Numbers | None = None,
    unbiased: bool = False,
    backend: str = "auto",
) -> Tensor:
    """The squared maximum mean discrepancy between two sets of rows.

    The kernel is `k(a, b) = sum_u weights[u] * exp(-|a - b|^2 / bandwidths[u])`.

    Args:
        x: (n, width) rows.
        y: (m, width) rows.
        bandwidths: by default the mean squared distance between distinct pooled rows, times 1/4, 1/2, 1, 2
            and 4. No gradient flows to them or through them.
        weights: one for each bandwidth; by default equal, summing to 1. No gradient flows to them.
        unbiased: leave out each row's pairing with itself. The result can then be negative.
        backend: `auto`, `reference`, `cpu` or `triton`. One asked for by name runs or raises.
            Under `torch.func` or forward-mode autograd, `auto` is `reference`.

    Returns:
        A scalar: fp64 for fp64 rows, otherwise fp32.
    """
    check_rows(x, y)
    fewest = 2 if unbiased else 1
    if x.shape[0] < fewest or y.shape[0] < fewest:
        name = "the unbiased MMD" if unbiased else "the MMD"
        raise ValueError(f"{name} needs {fewest} or more rows a side, got {x.shape[0]} and {y.shape[0]}")
    return _mmd(x, y, None, None, bandwidths, weights, unbiased, backend)


def cmk_mmd(
    x: Tensor,
    x_labels: Tensor,
    y: Tensor,
    y_labels: Tensor,
    *,
    bandwidths: Numbers | None = None,
    weights: Numbers | None = None,
    backend: str = "auto",
) -> Tensor:
    """The mean, over the classes present on both sides, of the biased `mk_mmd` of each class's rows.

    Either side's labels are integers of shape (rows,), where a negative one means "ignore this row", or
    non-negative class weights of shape (rows, classes), which gives LMMD. With weights, a class is present if
    it is some row's argmax, a row of zeros is ignored, and no gradient flows to the weights.

    The default bandwidths come from all rows that are not ignored. With no shared class the result is 0.
    The other arguments and the result are as in `mk_mmd`.
    """
    check_rows(x, y)
    check_labels("x", x, x_labels)
    check_labels("y", y, y_labels)
    if x_labels.ndim == y_labels.ndim == 2 and x_labels.shape[1] != y_labels.shape[1]:
        raise ValueError(f"x_labels has {x_labels.shape[1]} classes but y_labels has {y_labels.shape[1]}")
    if x_labels.ndim == 2:
        x_labels = x_labels.detach()
    if y_labels.ndim == 2:
        y_labels = y_labels.detach()
    return _mmd(x, y, x_labels, y_labels, bandwidths, weights, False, backend)


def _mmd(
    x: Tensor,
    y: Tensor,
    x_labels: Tensor | None,
    y_labels: Tensor | None,
    bandwidths: Numbers | None,
    weights: Numbers | None,
    unbiased: bool,
    backend: str,
) -> Tensor:
    if x.dtype != y.dtype:
        common = torch.promote_types(x.dtype, y.dtype)
        x, y = x.to(common), y.to(common)
    if backend != "auto":
        check_backend(backend, x.device, x.dtype)
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    if bandwidths is not None or weights is not None:
        bandwidths, weights = kernel_vectors(bandwidths, weights, x.device, dtype)
    transformed = is_transformed()
    if transformed and backend == "auto":
        backend = "reference"

    if backend == "reference" or dtype == torch.float64 or x.shape[0] + y.shape[0] == 0:
        pairs = pair_weights(x, y, x_labels, y_labels, unbiased, dtype)
        loss = reference.loss(x, y, pairs, bandwidths, weights)
        if unbiased:
            return loss
        # Rounding can take the biased estimate below zero. This lifts it and keeps its gradient.
        return loss - loss.detach().clamp_max(0)
    if transformed:
        refuse_tangents("mmd", backend, x, y)
    return fused_loss(x, y, x_labels, y_labels, bandwidths, weights, unbiased, backend, transformed)
