"""The Triton kernels that run before and after the pairs: one pass over the rows each.

`halves` is (padded rows, 2, padded width) fp16 and holds the centred rows in position order, zero where they
are padding or not counted. `row_stats` is (padded rows, 2) fp32. For each row it holds the squared norm of
`high + low`, and the row's unit: the power of two that multiplies `high + low` to give the centred row.
"""

import triton
import triton.language as tl

from ..triton_halves import scales_into_fp16, split
from .triton_labels import BLOCK, labels_of, place_rows

# Kernels take these as defaults, since Triton compares each global that they read at every launch.
ROWS = 16
COLUMNS = 128
PARTIAL_SUMS = 32


@triton.jit
def _locate(
    order_ptr: tl.tensor, counted_ptr: tl.tensor, positions: tl.tensor, stop: int
) -> tuple[tl.tensor, tl.tensor]:
    """The pooled row at each position, and whether it counts."""
    counted = positions < stop
    pooled = positions.to(tl.int64)
    if order_ptr is not None:
        pooled = tl.load(order_ptr + positions, mask=counted, other=0)
    if counted_ptr is not None:
        counted &= tl.load(counted_ptr + positions, mask=counted, other=0) != 0
    return pooled, counted


@triton.jit
def _load_rows(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    pooled: tl.tensor,
    counted: tl.tensor,
    columns: tl.tensor,
    x_rows: int,
    width: int,
) -> tl.tensor:
    wanted = counted[:, None] & (columns < width)[None, :]
    in_x = (pooled < x_rows)[:, None]
    offsets = tl.where(pooled < x_rows, pooled, pooled - x_rows)[:, None] * width + columns[None, :]
    from_x = tl.load(x_ptr + offsets, mask=wanted & in_x, other=0.0).to(tl.float32)
    from_y = tl.load(y_ptr + offsets, mask=wanted & ~in_x, other=0.0).to(tl.float32)
    return (from_x + from_y).to(tl.float64)


@triton.jit
def _sum_rows(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    x_labels_ptr: tl.tensor,
    y_labels_ptr: tl.tensor,
    order_ptr: tl.tensor,
    counted_ptr: tl.tensor,
    start: int,
    stop: int,
    columns: tl.tensor,
    x_rows: int,
    width: int,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The float64 sum and the number of the counted rows. Identical rows add up without rounding."""
    sums = tl.zeros([ROWS, columns.shape[0]], tl.float64)
    counts = tl.zeros([ROWS], tl.int32)
    for first in range(start, stop, ROWS):
        if x_labels_ptr is None:
            pooled, counted = _locate(order_ptr, counted_ptr, first + tl.arange(0, ROWS), stop)
        else:  # The order is not known yet.
            pooled = (first + tl.arange(0, ROWS)).to(tl.int64)
            counted = labels_of(x_labels_ptr, y_labels_ptr, pooled, x_rows, stop) >= 0
        sums += _load_rows(x_ptr, y_ptr, pooled, counted, columns, x_rows, width)
        counts += counted.to(tl.int32)
    return tl.sum(sums, axis=0), tl.sum(counts).to(tl.float64)


@triton.jit(do_not_specialize=["x_rows", "rows"])
def survey_kernel(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    x_labels_ptr: tl.tensor,
    y_labels_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    counted_ptr: tl.tensor,
    order_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    classes_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    x_rows: int,
    rows: int,
    width: int,
    ROWS: tl.constexpr = ROWS,
    COLUMNS: tl.constexpr = COLUMNS,
    PARTIAL_SUMS: tl.constexpr = PARTIAL_SUMS,
) -> None:
    """Sums the columns and, if there are labels, sorts them.

    The first programs fill `sums`, of shape (PARTIAL_SUMS, width + 1), whose last column counts the rows.
    Each of the others sorts one block of labels.
    """
    block = tl.program_id(0) - PARTIAL_SUMS * tl.cdiv(width, COLUMNS)
    if block < 0:
        part = tl.program_id(0) % PARTIAL_SUMS
        share = tl.cdiv(rows, PARTIAL_SUMS)
        start = part * share
        stop = tl.minimum((part + 1) * share, rows)
        columns = tl.program_id(0) // PARTIAL_SUMS * COLUMNS + tl.arange(0, COLUMNS)
        sums, count = _sum_rows(
            x_ptr,
            y_ptr,
            x_labels_ptr,
            y_labels_ptr,
            order_ptr,
            counted_ptr,
            start,
            stop,
            columns,
            x_rows,
            width,
            ROWS,
        )
        tl.store(sums_ptr + part * (width + 1) + columns, sums, mask=columns < width)
        tl.store(sums_ptr + part * (width + 1) + width, count, mask=tl.program_id(0) < PARTIAL_SUMS)
    elif x_labels_ptr is not None:
        classes = place_rows(
            block,
            x_labels_ptr,
            y_labels_ptr,
            coefficients_ptr,
            counted_ptr,
            order_ptr,
            starts_ptr,
            ends_ptr,
            x_rows,
            rows,
        )
        tl.store(classes_ptr + block, classes.to(tl.float64))


@triton.jit
def _centred_rows(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    order_ptr: tl.tensor,
    counted_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    positions: tl.tensor,
    columns: tl.tensor,
    x_rows: int,
    rows: int,
    width: int,
    PARTIAL_SUMS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if sums_ptr is None:
        sums, count = _sum_rows(
            x_ptr,
            y_ptr,
            None,
            None,
            order_ptr,
            counted_ptr,
            0,
            rows,
            columns,
            x_rows,
            width,
            positions.shape[0],
        )
    else:
        parts = sums_ptr + tl.arange(0, PARTIAL_SUMS) * (width + 1)
        sums = tl.sum(tl.load(parts[:, None] + columns[None, :], (columns < width)[None, :], 0.0), axis=0)
        count = tl.sum(tl.load(parts + width))
    mean = sums / tl.maximum(count, 1.0)
    pooled, counted = _locate(order_ptr, counted_ptr, positions, rows)
    values = _load_rows(x_ptr, y_ptr, pooled, counted, columns, x_rows, width)
    return tl.where(counted[:, None], (values - mean[None, :]).to(tl.float32), 0.0), count


@triton.jit(do_not_specialize=["x_rows", "rows"])
def centre_kernel(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    order_ptr: tl.tensor,
    counted_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    halves_ptr: tl.tensor,
    row_stats_ptr: tl.tensor,
    spreads_ptr: tl.tensor,
    x_rows: int,
    rows: int,
    width: int,
    padded_width: int,
    PRECISE: tl.constexpr,
    ROWS: tl.constexpr = ROWS,
    COLUMNS: tl.constexpr = COLUMNS,
    PARTIAL_SUMS: tl.constexpr = PARTIAL_SUMS,
) -> None:
    """Fills `halves` and `row_stats`, and `spreads`, whose sum is the mean squared distance.

    Without `sums`, every program adds up the columns itself, which for few rows is cheaper than a launch.
    """
    positions = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    largest = tl.zeros([ROWS], tl.float32)
    count = tl.zeros([], tl.float64)
    for first in range(0, width, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        values, count = _centred_rows(
            x_ptr,
            y_ptr,
            order_ptr,
            counted_ptr,
            sums_ptr,
            positions,
            columns,
            x_rows,
            rows,
            width,
            PARTIAL_SUMS,
        )
        largest = tl.maximum(largest, tl.max(tl.abs(values), axis=1))
    scale, unit = scales_into_fp16(largest)

    norms = tl.zeros([ROWS], tl.float32)
    for first in range(0, padded_width, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        values, _ = _centred_rows(
            x_ptr,
            y_ptr,
            order_ptr,
            counted_ptr,
            sums_ptr,
            positions,
            columns,
            x_rows,
            rows,
            width,
            PARTIAL_SUMS,
        )
        high, low = split(values * scale[:, None])
        if not PRECISE:
            low = tl.zeros_like(low)
        high_ptrs = halves_ptr + positions.to(tl.int64)[:, None] * (2 * padded_width) + columns[None, :]
        tl.store(high_ptrs, high, mask=(columns < padded_width)[None, :])
        tl.store(high_ptrs + padded_width, low, mask=(columns < padded_width)[None, :])
        # The norms of the rows as stored, in their own units, so that the distances are those of real points.
        stored = high.to(tl.float32) + low.to(tl.float32)
        norms += tl.sum(stored * stored, axis=1)
    tl.store(row_stats_ptr + 2 * positions, norms)
    tl.store(row_stats_ptr + 2 * positions + 1, unit)
    total = tl.sum(norms.to(tl.float64) * unit.to(tl.float64) * unit.to(tl.float64))
    tl.store(spreads_ptr + tl.program_id(0), 2 * total / tl.maximum(count - 1, 1.0))


@triton.jit
def add_up(values_ptr: tl.tensor, count: int) -> tl.tensor:
    sums = tl.zeros([256], tl.float64)
    for first in range(0, count, 256):
        index = first + tl.arange(0, 256)
        sums += tl.load(values_ptr + index, mask=index < count, other=0.0)
    return tl.sum(sums)


@triton.jit(do_not_specialize=["x_rows", "rows", "splits", "loss_count"])
def finish_kernel(
    halves_ptr: tl.tensor,
    row_stats_ptr: tl.tensor,
    order_ptr: tl.tensor,
    counted_ptr: tl.tensor,
    classes_ptr: tl.tensor,
    losses_ptr: tl.tensor,
    pulls_ptr: tl.tensor,
    pull_sums_ptr: tl.tensor,
    loss_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    grad_y_ptr: tl.tensor,
    x_rows: int,
    rows: int,
    splits: int,
    loss_count: int,
    width: int,
    padded_width: int,
    UNBIASED: tl.constexpr,
    ROWS: tl.constexpr = ROWS,
    COLUMNS: tl.constexpr = COLUMNS,
    LABEL_BLOCK: tl.constexpr = BLOCK,
) -> None:
    """Adds up what `pairs_kernel` left, in a fixed order, and puts the gradients in the inputs' row order."""
    share = tl.full([], 1.0, tl.float64)
    if classes_ptr is not None:
        share /= tl.maximum(add_up(classes_ptr, tl.cdiv(rows, LABEL_BLOCK)), 1.0)
    if tl.program_id(0) + tl.program_id(1) == 0:
        loss = (share * add_up(losses_ptr, loss_count)).to(tl.float32)
        tl.store(loss_ptr, loss if UNBIASED else tl.where(loss < 0, 0.0, loss))  # Only rounding goes below.
    if pulls_ptr is not None:
        positions = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
        inside = (positions < rows)[:, None] & (columns < width)[None, :]
        high_ptrs = halves_ptr + positions.to(tl.int64)[:, None] * (2 * padded_width) + columns[None, :]
        high = tl.load(high_ptrs, mask=inside, other=0.0).to(tl.float32)
        low = tl.load(high_ptrs + padded_width, mask=inside, other=0.0).to(tl.float32)
        zoom = tl.load(losses_ptr + loss_count).to(tl.float32)
        own_rows = (high + low) * (tl.load(row_stats_ptr + 2 * positions + 1) * zoom)[:, None]

        pulls = tl.zeros([ROWS, COLUMNS], tl.float32)
        pull_sums = tl.zeros([ROWS], tl.float64)
        for part in range(splits):
            parts = positions.to(tl.int64) * splits + part
            pulls += tl.load(pulls_ptr + parts[:, None] * padded_width + columns[None, :], inside, 0.0)
            pull_sums += tl.load(pull_sums_ptr + parts)

        pooled, counted = _locate(order_ptr, counted_ptr, positions, rows)
        gradient = 4 * share.to(tl.float32) * zoom * (pulls - pull_sums.to(tl.float32)[:, None] * own_rows)
        gradient = tl.where(counted[:, None], gradient, 0.0)
        in_x = (pooled < x_rows)[:, None]
        offsets = tl.where(pooled < x_rows, pooled, pooled - x_rows)[:, None] * width + columns[None, :]
        if grad_x_ptr is not None:
            tl.store(grad_x_ptr + offsets, gradient, mask=inside & in_x)
        if grad_y_ptr is not None:
            tl.store(grad_y_ptr + offsets, gradient, mask=inside & ~in_x)
