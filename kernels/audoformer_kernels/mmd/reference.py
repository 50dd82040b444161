"""The MMD in plain PyTorch: any device, any float dtype, differentiable to any order."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..transforms import is_transformed
from .pair_weights import Labels, PairWeights, pair_weights, plain_coefficients

DEFAULT_KERNELS = 5
PAIRS_PER_CHUNK = 2**20
# Every back end multiplies or divides the rows by this if their squares would overflow or underflow in fp32.
# The factor used, which is usually 1, is called the zoom.
ZOOM = 2.0**64
NARROWEST_ZOOMED = 2.0**-100  # A zoomed bandwidth may not round to 0, which would switch its kernel off.


class _Prepared(NamedTuple):
    """What the sums over pairs need."""

    rows: Tensor
    """Pooled, sorted by group, centred and zoomed."""
    norms: Tensor
    """The rows' squared lengths."""
    coefficients: Tensor
    groups: Tensor | None
    rates: Tensor
    """The inverses of the bandwidths."""
    weights: Tensor
    typical_values: Tensor
    """Subtracted from each kernel, so that the x-x, y-y and x-y sums are small before they cancel."""
    unbiased: bool


def loss(
    x: Tensor, y: Tensor, pairs: PairWeights, bandwidths: Tensor | None, weights: Tensor | None
) -> Tensor:
    """The loss, with gradients left to autograd."""
    with torch.autocast(x.device.type, enabled=False):
        prepared, _ = _prepare(x, y, pairs, bandwidths, weights)
        size = prepared.rows.shape[0]
        if size * size <= PAIRS_PER_CHUNK:
            return _chunk_loss(prepared, 0, size)
        return _total_loss(prepared) if is_transformed() else _RecomputedInChunks.apply(*prepared)


def run(
    x: Tensor,
    y: Tensor,
    pairs: PairWeights | Labels,
    bandwidths: Tensor | None,
    weights: Tensor | None,
    need_grad_x: bool,
    need_grad_y: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The interface of every back end: the fp32 loss, not below 0 if biased, and the gradients needed.

    `x` and `y` share a dtype (fp32, fp16 or bf16), may have any strides, and have at least one row between
    them. `bandwidths` and `weights` are contiguous fp32 vectors on their device; None means the default five
    bandwidths, and equal weights that sum to 1. A kernel of zero bandwidth adds nothing. The gradients are
    new contiguous fp32 tensors in the inputs' row order.
    """
    if isinstance(pairs, Labels):
        pairs = pair_weights(x, y, *pairs, False, torch.promote_types(x.dtype, torch.float32))
    with torch.autocast(x.device.type, enabled=False), torch.no_grad():
        prepared, zoom = _prepare(x, y, pairs, bandwidths, weights)
        total = _total_loss(prepared).clamp_min(-torch.inf if pairs.unbiased else 0)
        if not (need_grad_x or need_grad_y):
            return total, None, None
        gradient = _total_gradient(prepared) * zoom
        if pairs.counted is not None:
            gradient = torch.where(pairs.counted[:, None], gradient, 0)
        if pairs.order is not None:
            gradient = gradient[pairs.order.argsort()]
        grad_x, grad_y = gradient.split([x.shape[0], y.shape[0]])
        return total, grad_x.clone() if need_grad_x else None, grad_y.clone() if need_grad_y else None


class _RecomputedInChunks(torch.autograd.Function):
    """The loss over many chunks of pairs, each of which the backward computes again.

    `torch.utils.checkpoint` would keep small graph nodes, which stop the allocator from reusing freed memory.
    """

    @staticmethod
    def forward(ctx: Any, *fields: Any) -> Tensor:
        prepared = _Prepared(*fields)
        ctx.save_for_backward(*prepared[:-1])
        ctx.unbiased = prepared.unbiased
        return _total_loss(prepared)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        fields = (*ctx.saved_tensors, ctx.unbiased)
        prepared = _Prepared(*fields)
        with torch.autocast(upstream.device.type, enabled=False):
            # The gradient for the rows includes what passes through their norms.
            return upstream * _total_gradient(prepared), *[None] * (len(prepared) - 1)


def _prepare(
    x: Tensor, y: Tensor, pairs: PairWeights, bandwidths: Tensor | None, weights: Tensor | None
) -> tuple[_Prepared, Tensor]:
    """Returns the prepared rows and kernels, and the zoom."""
    rows = torch.cat([x, y]).to(torch.promote_types(x.dtype, torch.float32)).contiguous()
    if pairs.order is not None:
        rows = rows.index_select(0, pairs.order)
    counted = pairs.counted
    if counted is None:
        counted = rows.new_ones(rows.shape[0], dtype=torch.bool)
    count = counted.sum()

    rows = torch.where(counted[:, None], rows, 0)
    # The second pass removes the first mean's rounding, so identical rows become exactly zero.
    for _ in range(2):
        rows = torch.where(counted[:, None], rows - rows.detach().sum(0) / count.clamp_min(1), 0)
    spread = rows.detach().square().sum() / count.clamp_min(1)
    zoom = torch.where(spread > ZOOM, 1 / ZOOM, torch.where(spread < 1 / ZOOM, ZOOM, torch.ones_like(spread)))
    rows = rows * zoom
    norms = rows.square().sum(1)

    mean_squared_distance = 2 * norms.detach().sum() / (count - 1).clamp_min(1)
    if bandwidths is None:
        octaves = torch.arange(DEFAULT_KERNELS, device=rows.device, dtype=rows.dtype) - DEFAULT_KERNELS // 2
        bandwidths = mean_squared_distance * octaves.exp2()
    else:
        bandwidths = zoomed_bandwidths(bandwidths, zoom)
    if weights is None:
        weights = torch.full_like(bandwidths, 1 / bandwidths.shape[0])
    rates = torch.where(bandwidths < torch.finfo(rows.dtype).tiny, 0, 1 / bandwidths)
    typical_values = torch.exp(-rates * mean_squared_distance)

    coefficients = pairs.coefficients
    if coefficients is None:
        coefficients = plain_coefficients(x.shape[0], y.shape[0], rows.device, rows.dtype)
    groups = pairs.group_starts
    return _Prepared(rows, norms, coefficients, groups, rates, weights, typical_values, pairs.unbiased), zoom


def zoomed_bandwidths(bandwidths: Tensor | float, zoom: Tensor) -> Tensor:
    """The bandwidths that give the same kernel values on rows that were multiplied by `zoom`."""
    zoomed = bandwidths * zoom * zoom
    return torch.where((zoom < 1) & (bandwidths > 0), zoomed.clamp_min(NARROWEST_ZOOMED), zoomed)


def _chunks(prepared: _Prepared) -> list[tuple[int, int]]:
    size = prepared.rows.shape[0]
    step = max(1, PAIRS_PER_CHUNK // size)
    return [(start, min(start + step, size)) for start in range(0, size, step)]


def _total_loss(prepared: _Prepared) -> Tensor:
    total = prepared.rows.new_zeros(())
    for start, stop in _chunks(prepared):
        # Not in place: compiled by torch 2.11, a Function loses the gradient of an output updated in place.
        total = total + _chunk_loss(prepared, start, stop)
    return total


def _total_gradient(prepared: _Prepared) -> Tensor:
    gradient = torch.empty_like(prepared.rows)
    for start, stop in _chunks(prepared):
        gradient[start:stop] = _chunk_gradient(prepared, start, stop)
    return gradient


def _distances_and_weights(prepared: _Prepared, start: int, stop: int) -> tuple[Tensor, Tensor]:
    rows, norms, coefficients, groups, *_ = prepared
    distances = norms[start:stop, None] + norms - 2 * rows[start:stop] @ rows.T
    position = torch.arange(rows.shape[0], device=rows.device)
    paired = position[start:stop, None] != position
    if groups is not None:
        paired = paired & (groups[start:stop, None] == groups)
    # A plain clamp would also drop the gradient of the close pairs that rounding took below zero.
    distances = distances - distances.detach().clamp_max(0)
    return distances, coefficients[start:stop] @ coefficients.T * paired


def _chunk_loss(prepared: _Prepared, start: int, stop: int) -> Tensor:
    distances, pair_weight = _distances_and_weights(prepared, start, stop)
    kernel = torch.zeros_like(distances)
    *_, rates, weights, typical_values, unbiased = prepared
    for index in range(rates.shape[0]):
        kernel = kernel + weights[index] * (torch.exp(distances * -rates[index]) - typical_values[index])
    diagonal_weight = 0 if unbiased else prepared.coefficients[start:stop].square().sum()
    return (pair_weight * kernel).sum() + diagonal_weight * (weights * (1 - typical_values)).sum()


def _chunk_gradient(prepared: _Prepared, start: int, stop: int) -> Tensor:
    distances, pair_weight = _distances_and_weights(prepared, start, stop)
    slope = torch.zeros_like(distances)
    for rate, weight in zip(prepared.rates.unbind(), prepared.weights.unbind(), strict=True):
        slope += weight * rate * torch.exp(distances * -rate)
    pull = pair_weight * slope
    return 4 * (pull @ prepared.rows - pull.sum(1, keepdim=True) * prepared.rows[start:stop])
