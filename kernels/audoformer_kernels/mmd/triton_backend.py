"""The `triton` back end of the MMD, in up to four launches.

1. `survey_kernel` sums the columns and sorts the labels. A small call without labels skips it.
2. `centre_kernel` centres the rows and splits them into two fp16 halves.
3. `pairs_kernel` visits every pair of rows, and leaves partial sums of the loss and the gradient.
4. `finish_kernel` adds those up.
"""

import torch
from torch import Tensor

from ..triton_support import blocks_of, card_of, launching_on, wants_fp32
from . import triton_labels
from .pair_weights import Labels, PairWeights, pair_weights
from .triton_pairs import pairs_kernel
from .triton_rows import COLUMNS, PARTIAL_SUMS, ROWS, centre_kernel, finish_kernel, survey_kernel
from .triton_tiles import choose_splits, choose_tile

_SURVEY_FROM_VALUES = 1 << 16  # With fewer, and no labels, `centre_kernel` finds the mean itself.


def run(
    x: Tensor,
    y: Tensor,
    pairs: PairWeights | Labels,
    bandwidths: Tensor | None,
    weights: Tensor | None,
    need_grad_x: bool,
    need_grad_y: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """See `reference.run`."""
    x, y = x.contiguous(), y.contiguous()
    x_rows, width = x.shape
    rows = x_rows + y.shape[0]
    need_grad = need_grad_x or need_grad_y
    precise = wants_fp32()
    card = card_of(x.device)
    if isinstance(pairs, Labels) and rows > triton_labels.MOST_ROWS:
        pairs = pair_weights(x, y, *pairs, False, torch.float32)

    with launching_on(x.device):
        pairs, sums, classes = _survey(x, y, pairs)
        tile = choose_tile(rows, pairs, bandwidths is None, card)
        padded_rows = _round_up(rows, max(tile.own, tile.partners))
        padded_width = _round_up(width, tile.columns)
        blocks = padded_rows // tile.own
        splits = choose_splits(tile, padded_rows, padded_width, card)

        halves = x.new_empty(padded_rows, 2, padded_width, dtype=torch.float16)
        row_stats = x.new_empty(padded_rows, 2, dtype=torch.float32)
        spreads = x.new_empty(padded_rows // ROWS, dtype=torch.float64)
        centre_kernel[(padded_rows // ROWS,)](
            x,
            y,
            pairs.order,
            pairs.counted,
            sums,
            halves,
            row_stats,
            spreads,
            x_rows,
            rows,
            width,
            padded_width,
            precise,
        )

        losses = spreads.new_empty(blocks * splits + 1)
        pulls = row_stats.new_empty(padded_rows, splits, padded_width) if need_grad else None
        pull_sums = spreads.new_empty(padded_rows, splits) if need_grad else None
        pairs_kernel[blocks, splits](
            halves,
            row_stats,
            spreads,
            pairs.coefficients,
            pairs.group_starts,
            pairs.group_ends,
            bandwidths,
            weights,
            losses,
            pulls,
            pull_sums,
            x_rows,
            rows,
            padded_rows // ROWS,
            0 if bandwidths is None else bandwidths.shape[0],
            padded_width,
            RANK=1 if pairs.coefficients is None else pairs.coefficients.shape[1],
            PRECISE=precise,
            OWN=tile.own,
            PARTNERS=tile.partners,
            COLUMNS=tile.columns,
            STAGES=tile.stages,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

        loss = row_stats.new_empty(())
        grad_x = row_stats.new_empty(x.shape) if need_grad_x else None
        grad_y = row_stats.new_empty(y.shape) if need_grad_y else None
        grid = (blocks_of(rows, ROWS), blocks_of(width, COLUMNS)) if need_grad else (1,)
        finish_kernel[grid](
            halves,
            row_stats,
            pairs.order,
            pairs.counted,
            classes,
            losses,
            pulls,
            pull_sums,
            loss,
            grad_x,
            grad_y,
            x_rows,
            rows,
            splits,
            blocks * splits,
            width,
            padded_width,
            pairs.unbiased,
        )
    return loss, grad_x, grad_y


def _survey(
    x: Tensor, y: Tensor, pairs: PairWeights | Labels
) -> tuple[PairWeights, Tensor | None, Tensor | None]:
    """Returns the pair weights, partial sums of the columns, and partial counts of the shared classes.

    The sums are None if the launch was skipped. The counts are None unless it sorted labels.
    """
    x_rows, width = x.shape
    rows = x_rows + y.shape[0]
    x_labels = y_labels = classes = None
    programs = PARTIAL_SUMS * blocks_of(width, COLUMNS)
    if isinstance(pairs, Labels):
        x_labels = pairs.x.long().contiguous()
        y_labels = pairs.y.long().contiguous()
        coefficients = x.new_empty(rows, 1, dtype=torch.float32)
        counted = x.new_empty(rows, dtype=torch.bool)
        order, starts, ends = (x.new_empty(rows, dtype=torch.int64) for _ in range(3))
        pairs = PairWeights(coefficients, counted, order, starts, ends)
        classes = x.new_empty(blocks_of(rows, triton_labels.BLOCK), dtype=torch.float64)
        programs += classes.shape[0]
    elif rows * _round_up(width, COLUMNS) < _SURVEY_FROM_VALUES:
        return pairs, None, None
    sums = x.new_empty(PARTIAL_SUMS, width + 1, dtype=torch.float64)
    survey_kernel[(programs,)](
        x,
        y,
        x_labels,
        y_labels,
        pairs.coefficients,
        pairs.counted,
        pairs.order,
        pairs.group_starts,
        pairs.group_ends,
        classes,
        sums,
        x_rows,
        rows,
        width,
    )
    return pairs, sums, classes


def _round_up(count: int, block: int) -> int:
    return blocks_of(count, block) * block
