"""Sorts integer labels into groups inside a Triton kernel, as `pair_weights` does in PyTorch.

It is a rank sort: a row's position is the number of rows that must come before it.
"""

import triton
import triton.language as tl

MOST_ROWS = 1 << 15  # Every pair of labels is compared. Beyond this, PyTorch's sort is the quicker.
BLOCK = 16  # the rows that a program places
_BLOCK = tl.constexpr(BLOCK)
_COMPARED = tl.constexpr(64)


@triton.jit
def labels_of(
    x_labels_ptr: tl.tensor, y_labels_ptr: tl.tensor, pooled: tl.tensor, x_rows: int, stop: int
) -> tl.tensor:
    from_x = tl.load(x_labels_ptr + pooled, mask=pooled < tl.minimum(x_rows, stop), other=-1)
    from_y = tl.load(y_labels_ptr + (pooled - x_rows), mask=(pooled >= x_rows) & (pooled < stop), other=-1)
    return tl.where(pooled < x_rows, from_x, from_y)


@triton.jit
def _count(
    labels_ptr: tl.tensor, rows: int, labels: tl.tensor, own: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Counts a side's rows with a lower label, with the same label, and with it before row `own`."""
    counts = tl.zeros([_BLOCK, _COMPARED], tl.int32)  # Each holds the three counts, in ten bits each.
    for first in range(0, rows, _COMPARED):
        others = (first + tl.arange(0, _COMPARED))[None, :]
        theirs = tl.load(labels_ptr + others, mask=others < rows, other=0)
        if_same = tl.where(others < own[:, None], 1 << 20 | 1 << 10, 1 << 10)
        marks = tl.where(theirs == labels[:, None], if_same, (theirs < labels[:, None]).to(tl.int32))
        counts += tl.where(others < rows, marks, 0)
    return tl.sum(counts & 1023, axis=1), tl.sum(counts >> 10 & 1023, axis=1), tl.sum(counts >> 20, axis=1)


@triton.jit
def place_rows(
    block: int,
    x_labels_ptr: tl.tensor,
    y_labels_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    counted_ptr: tl.tensor,
    order_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    x_rows: int,
    rows: int,
) -> tl.tensor:
    """Writes the `PairWeights` of one block of rows, not yet divided by the number of shared classes.

    Returns how many shared classes have their first row in this block.
    """
    own = block * _BLOCK + tl.arange(0, _BLOCK)
    labels = labels_of(x_labels_ptr, y_labels_ptr, own, x_rows, rows)
    x_lower, x_count, x_earlier = _count(x_labels_ptr, x_rows, labels, own)
    y_lower, y_count, y_earlier = _count(y_labels_ptr, rows - x_rows, labels, own - x_rows)
    start = x_lower + y_lower
    position = start + x_earlier + y_earlier
    shared = (labels >= 0) & (x_count > 0) & (y_count > 0)
    signed_count = tl.where(shared, tl.where(own < x_rows, x_count, -y_count), 1).to(tl.float32)
    tl.store(coefficients_ptr + position, tl.div_rn(shared.to(tl.float32), signed_count), mask=own < rows)
    tl.store(counted_ptr + position, labels >= 0, mask=own < rows)
    tl.store(order_ptr + position, own, mask=own < rows)
    tl.store(starts_ptr + position, tl.where(shared, start, position), mask=own < rows)
    tl.store(ends_ptr + position, tl.where(shared, start + x_count + y_count, position + 1), mask=own < rows)
    return tl.sum((shared & (position == start)).to(tl.int32))
