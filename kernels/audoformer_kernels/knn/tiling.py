"""The search of a bank of any size, a tile at a time, around PyTorch's or FAISS's cosines."""

from collections.abc import Callable

import torch
from torch import Tensor

from audoformer_kernels.knn import ranking
from audoformer_kernels.knn.lengths import unit_rows, with_lengths

# Takes unit queries, a tile of the bank's rows, their lengths and k. Returns the cosines and the row numbers
# of candidates that include each query's k best. Where a query or a length is not finite, the cosine is far
# below -1.
Search = Callable[[Tensor, Tensor, Tensor, int], tuple[Tensor, Tensor]]

_BANK_ROWS = 16384
_VALUES_PER_QUERY_TILE = 1 << 22


def nearest(
    search: Search, queries: Tensor, bank: Tensor, k: int, exclude: Tensor | None, labels: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each query's `k` largest cosines in fp32, the best first, and the ids of their rows.

    Every back end has this interface. A row's id is its label if there are `labels`, and otherwise its
    number. Ties go to the lower id, and a row with a negative label is never returned. Where no row is left,
    the results are NaN and -1. `exclude` and `labels` are contiguous int64, and at most one is given.
    """
    order = None
    if labels is not None:
        # `search` prefers the earlier of two equal rows. In this order, that is the lower class.
        labels, order = labels.sort(stable=True)
    queries_per_tile = max(1, _VALUES_PER_QUERY_TILE // max(queries.shape[1], 32 * k))
    keys = []
    for first in range(0, len(queries), queries_per_tile):
        span = slice(first, first + queries_per_tile)
        excluded = None if exclude is None else exclude[span]
        keys.append(_search_bank(search, queries[span], bank, k, excluded, labels, order))
    return ranking.mark_missing(*ranking.unpack(torch.cat(keys)))


def _search_bank(
    search: Search,
    queries: Tensor,
    bank: Tensor,
    k: int,
    exclude: Tensor | None,
    sorted_labels: Tensor | None,
    order: Tensor | None,
) -> Tensor:
    """The keys of the `k` best rows for one tile of queries. The bank is read in `order`, if one is given."""
    unit_queries = unit_rows(_widened(queries)).float()
    candidates = k if exclude is None else k + 1
    best = bank.new_empty(len(queries), 0, dtype=torch.int64)
    for start in range(0, len(bank), _BANK_ROWS):
        span = slice(start, start + _BANK_ROWS)
        rows = bank[span] if order is None else bank[order[span]]
        rows, lengths = with_lengths(_widened(rows))
        if rows.dtype == torch.float64:
            # These may not fit fp32 until they are normalised. A length that is not finite becomes NaN.
            rows = (rows / lengths).float()
            lengths = (lengths / lengths).float()
        if sorted_labels is not None:
            lengths.masked_fill_(sorted_labels[span, None] < 0, torch.nan)

        cosines, index = search(unit_queries, rows, lengths, min(candidates, len(rows)))
        index += start
        if exclude is not None:
            cosines.masked_fill_(index == exclude[:, None], -torch.inf)
        ids = index if sorted_labels is None else sorted_labels[index].clamp_(min=0)
        best = torch.cat([best, ranking.pack(cosines, ids)], dim=1)
        best = best.topk(min(k, best.shape[1])).values
    return best


def _widened(rows: Tensor) -> Tensor:
    return rows.to(torch.promote_types(rows.dtype, torch.float32)).contiguous()
