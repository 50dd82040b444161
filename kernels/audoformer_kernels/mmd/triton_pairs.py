"""The Triton kernel that visits every pair of rows, for the loss and its gradient at once.

`W` holds the pairs' weights and `Z` the rows. With `P = -W k'`, whose entries are called pulls, the gradient
is `4 (P Z - rowsum(P) z)`. A program takes a block of rows (`own`) and every `splits`-th tile of the rows
that they are paired with (`partners`). It keeps its share of `P Z` in its part of the buffer `pulls` rather
than in registers, so one kernel serves any width, with no atomics and no distance computed twice.
"""

import triton
import triton.language as tl

from ..triton_halves import product, scales_into_fp16, split
from .reference import DEFAULT_KERNELS, NARROWEST_ZOOMED, ZOOM
from .triton_rows import add_up

_DEFAULT_KERNELS = tl.constexpr(DEFAULT_KERNELS)
_WIDEST_DEFAULT = tl.constexpr(2.0 ** (DEFAULT_KERNELS // 2))
_ZOOM = tl.constexpr(ZOOM)
_NARROWEST_ZOOMED = tl.constexpr(NARROWEST_ZOOMED)
_SMALLEST_NORMAL = tl.constexpr(2.0**-126)


@triton.jit
def _expm1(t: tl.tensor, exp_t: tl.tensor) -> tl.tensor:
    """`exp(t) - 1` for t <= 0, by its series where the subtraction would lose digits."""
    series = 1 / 720 + t * (1 / 5040 + t * (1 / 40320))
    series = 1 + t * (1 / 2 + t * (1 / 6 + t * (1 / 24 + t * (1 / 120 + t * series))))
    return tl.where(t > -0.5, t * series, exp_t - 1)


@triton.jit
def _rate(bandwidth: tl.tensor) -> tl.tensor:
    return tl.div_rn(1.0, tl.where(bandwidth < _SMALLEST_NORMAL, float("inf"), bandwidth))


@triton.jit
def _default_kernels(
    distances: tl.tensor, slowest_rate: tl.tensor, weights_ptr: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """`k(d) - k(0)` and `-k'(d)`. Each kernel is the square of the last: g^2 - 1 = (g - 1) + (g - 1) g."""
    exponent = distances * -slowest_rate
    drop = _expm1(exponent, tl.exp(exponent))
    gaussian = drop + 1
    values = tl.zeros_like(distances)
    slopes = tl.zeros_like(distances)
    for octave in tl.static_range(_DEFAULT_KERNELS):
        weight = 1 / _DEFAULT_KERNELS
        if weights_ptr is not None:
            weight = tl.load(weights_ptr + (_DEFAULT_KERNELS - 1 - octave))
        values += weight * drop
        slopes += weight * (1 << octave) * gaussian
        drop += drop * gaussian
        # Squaring doubles the relative error, so it waits until adding 1 would cancel.
        gaussian = drop + 1 if octave < 2 else gaussian * gaussian
    return values, slopes * slowest_rate


@triton.jit
def _given_kernels(
    distances: tl.tensor, bandwidths_ptr: tl.tensor, weights_ptr: tl.tensor, kernels: int, zoom: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    values = tl.zeros_like(distances)
    slopes = tl.zeros_like(distances)
    for kernel in range(kernels):
        bandwidth = tl.load(bandwidths_ptr + kernel)
        zoomed = bandwidth * zoom * zoom
        rate = _rate(tl.where((zoom < 1) & (bandwidth > 0), tl.maximum(zoomed, _NARROWEST_ZOOMED), zoomed))
        weight = tl.div_rn(1.0, tl.cast(kernels, tl.float32))
        if weights_ptr is not None:
            weight = tl.load(weights_ptr + kernel)
        exponent = distances * -rate
        gaussian = tl.exp(exponent)
        values += weight * _expm1(exponent, gaussian)
        slopes += weight * rate * gaussian
    return values, slopes


@triton.jit
def _coefficient_products(
    own: tl.tensor, partners: tl.tensor, coefficients_ptr: tl.tensor, rows: int, RANK: tl.constexpr
) -> tl.tensor:
    left_ptrs = coefficients_ptr + own.to(tl.int64) * RANK
    right_ptrs = coefficients_ptr + partners.to(tl.int64) * RANK
    weights = tl.zeros([own.shape[0], partners.shape[0]], tl.float32)
    if RANK <= 2:
        for column in tl.static_range(RANK):
            left = tl.load(left_ptrs + column, mask=own < rows, other=0.0)
            right = tl.load(right_ptrs + column, mask=partners < rows, other=0.0)
            weights += left[:, None] * right[None, :]
    else:
        for first in tl.range(0, RANK, 16, num_stages=1):
            columns = first + tl.arange(0, 16)
            left_mask = (own < rows)[:, None] & (columns < RANK)[None, :]
            right_mask = (partners < rows)[None, :] & (columns < RANK)[:, None]
            left = tl.load(left_ptrs[:, None] + columns[None, :], mask=left_mask, other=0.0)
            right = tl.load(right_ptrs[None, :] + columns[:, None], mask=right_mask, other=0.0)
            weights = tl.dot(left, right, weights, input_precision="tf32x3")
    return weights


@triton.jit
def _pair_weights(
    own: tl.tensor,
    partners: tl.tensor,
    coefficients_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    x_rows: int,
    rows: int,
    RANK: tl.constexpr,
) -> tl.tensor:
    if coefficients_ptr is None:
        x_share = tl.div_rn(1.0, tl.cast(x_rows, tl.float32))
        y_share = tl.div_rn(-1.0, tl.cast(rows - x_rows, tl.float32))
        left = tl.where(own < x_rows, x_share, tl.where(own < rows, y_share, 0.0))
        right = tl.where(partners < x_rows, x_share, tl.where(partners < rows, y_share, 0.0))
        weights = left[:, None] * right[None, :]
    else:
        weights = _coefficient_products(own, partners, coefficients_ptr, rows, RANK)
    paired = own[:, None] != partners[None, :]
    if starts_ptr is not None:
        starts = tl.load(starts_ptr + own, mask=own < rows, other=0).to(tl.int32)
        ends = tl.load(ends_ptr + own, mask=own < rows, other=0).to(tl.int32)
        paired &= (starts[:, None] <= partners[None, :]) & (partners[None, :] < ends[:, None])
    return tl.where(paired, weights, 0.0)


@triton.jit
def _inner_products(
    own_ptr: tl.tensor,
    partners_ptr: tl.tensor,
    padded_width: int,
    PRECISE: tl.constexpr,
    OWN: tl.constexpr,
    PARTNERS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    columns = tl.arange(0, COLUMNS)
    left = tl.arange(0, OWN)[:, None] * (2 * padded_width) + columns[None, :]
    right = tl.arange(0, PARTNERS)[None, :] * (2 * padded_width) + columns[:, None]
    products = tl.zeros([OWN, PARTNERS], tl.float32)
    for first in range(0, padded_width, COLUMNS):
        products += product(
            tl.load(own_ptr + first + left),
            tl.load(own_ptr + (padded_width + first) + left),
            tl.load(partners_ptr + first + right),
            tl.load(partners_ptr + (padded_width + first) + right),
            PRECISE,
        )
    return products


@triton.jit
def _row_sums(terms: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """Each row's sum in float64. The x and y terms nearly cancel, so only short runs are added in fp32."""
    if not PRECISE:
        terms = tl.sum(terms, axis=1, keep_dims=True)
    elif terms.shape[1] > 32:  # Most cards are too slow at float64 for every pair of a large tile.
        terms = tl.sum(tl.reshape(terms, [terms.shape[0], terms.shape[1] // 16, 16]), axis=2)
    return tl.sum(terms.to(tl.float64), axis=1)


@triton.jit
def _add_pulls(
    pull_ptrs: tl.tensor,
    pulls: tl.tensor,
    partners_ptr: tl.tensor,
    padded_width: int,
    PRECISE: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Adds `pulls @ partners` to the sums at `pull_ptrs`."""
    scale, unit = scales_into_fp16(tl.max(tl.abs(pulls), axis=1))
    high, low = split(pulls * scale[:, None])
    right = tl.arange(0, pulls.shape[1])[:, None] * (2 * padded_width) + tl.arange(0, COLUMNS)[None, :]
    # Another thread of this program may have written the sums that this one is about to read.
    tl.debug_barrier()
    # Naming the stages makes Triton prefetch the sums too, not just the operands of the products.
    for first in tl.range(0, padded_width, COLUMNS, num_stages=STAGES):
        sums = tl.load(pull_ptrs + first)
        partners_high = tl.load(partners_ptr + first + right)
        partners_low = tl.load(partners_ptr + (padded_width + first) + right)
        pulled = product(high, low, partners_high, partners_low, PRECISE)
        tl.store(pull_ptrs + first, sums + pulled * unit[:, None])


@triton.jit(do_not_specialize=["x_rows", "rows", "spread_count", "kernels"])
def pairs_kernel(
    halves_ptr: tl.tensor,
    row_stats_ptr: tl.tensor,
    spreads_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    bandwidths_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    losses_ptr: tl.tensor,
    pulls_ptr: tl.tensor,
    pull_sums_ptr: tl.tensor,
    x_rows: int,
    rows: int,
    spread_count: int,
    kernels: int,
    padded_width: int,
    RANK: tl.constexpr,
    PRECISE: tl.constexpr,
    OWN: tl.constexpr,
    PARTNERS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Writes each program's loss to `losses`, and each row's `pulls` and `pull_sums` for each split.

    The last entry of `losses` passes the zoom on to `finish_kernel`.
    """
    part = tl.program_id(1)
    splits = tl.num_programs(1)
    first_own = tl.program_id(0) * OWN
    own = first_own + tl.arange(0, OWN)
    own_ptr = halves_ptr + first_own.to(tl.int64) * (2 * padded_width)
    spread = add_up(spreads_ptr, spread_count)
    zoom = tl.where(spread > _ZOOM, 1 / _ZOOM, tl.where(spread < 1 / _ZOOM, _ZOOM, 1.0)).to(tl.float32)
    tl.store(losses_ptr + tl.num_programs(0) * splits, zoom, mask=tl.program_id(0) + part == 0)
    own_units = tl.load(row_stats_ptr + 2 * own + 1) * zoom
    own_norms = tl.load(row_stats_ptr + 2 * own) * own_units * own_units
    if bandwidths_ptr is None:
        slowest_rate = _rate((spread * zoom * zoom).to(tl.float32) * _WIDEST_DEFAULT)
    if pulls_ptr is not None:
        pulls_ptr += (first_own.to(tl.int64) * splits + part) * padded_width
        pull_rows = tl.arange(0, OWN) * (splits * padded_width)
        pull_ptrs = pulls_ptr + (pull_rows[:, None] + tl.arange(0, COLUMNS)[None, :])
        for first in range(0, padded_width, COLUMNS):
            tl.store(pull_ptrs + first, tl.zeros([OWN, COLUMNS], tl.float32))

    start, stop = 0, rows
    if starts_ptr is not None:
        start = tl.load(starts_ptr + first_own).to(tl.int32) // PARTNERS * PARTNERS
        stop = tl.load(ends_ptr + tl.minimum(first_own + OWN, rows) - 1).to(tl.int32)
    losses = tl.zeros([OWN], tl.float64)
    pull_sums = tl.zeros([OWN], tl.float64)
    for first_partner in range(start + part * PARTNERS, stop, splits * PARTNERS):
        partners = first_partner + tl.arange(0, PARTNERS)
        partners_ptr = halves_ptr + tl.cast(first_partner, tl.int64) * (2 * padded_width)
        products = _inner_products(own_ptr, partners_ptr, padded_width, PRECISE, OWN, PARTNERS, COLUMNS)
        units = (tl.load(row_stats_ptr + 2 * partners + 1) * zoom)[None, :]
        norms = tl.load(row_stats_ptr + 2 * partners)[None, :] * units * units
        distances = own_norms[:, None] + norms - products * (2 * own_units)[:, None] * units
        # Tensor cores truncate, which would leave a row and its copy a few units of rounding apart.
        resolution = tl.where(own_norms[:, None] == norms, own_norms[:, None] * 2.0**-19, 0.0)
        distances = tl.where(distances < resolution, 0.0, distances)

        if bandwidths_ptr is None:
            values, slopes = _default_kernels(distances, slowest_rate, weights_ptr)
        else:
            values, slopes = _given_kernels(distances, bandwidths_ptr, weights_ptr, kernels, zoom)
        weights = _pair_weights(own, partners, coefficients_ptr, starts_ptr, ends_ptr, x_rows, rows, RANK)
        losses += tl.sum(weights * values, axis=1).to(tl.float64)
        if pulls_ptr is not None:
            pulls = weights * slopes
            pull_sums += _row_sums(pulls, PRECISE)
            _add_pulls(pull_ptrs, pulls * units, partners_ptr, padded_width, PRECISE, COLUMNS, STAGES)

    tl.store(losses_ptr + tl.program_id(0) * splits + part, tl.sum(losses))
    if pulls_ptr is not None:
        tl.store(pull_sums_ptr + own * splits + part, pull_sums)
