"""The `triton` back end, in two launches.

`search_kernel` splits the bank between programs, each of which keeps the best candidates of its queries in
registers. `merge_kernel` then picks each query's best from all the splits, and can count their vote.

A candidate is a key of `ranking.pack`. Keys are totally ordered, so no result depends on the splits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from audoformer_kernels.knn.ranking import LOW_BITS, WEIGHT_SCALE
from audoformer_kernels.triton_halves import product, scales_into_fp16, split
from audoformer_kernels.triton_support import blocks_of, card_of, launching_on, power_of_two, wants_fp32

FEW_QUERIES = {"QUERIES": 64, "ROWS": 64, "COLUMNS": 32, "num_warps": 4, "num_stages": 2}
MANY_QUERIES = {"QUERIES": 128, "ROWS": 64, "COLUMNS": 32, "num_warps": 8, "num_stages": 3}
_MOST_CANDIDATES = 2048  # `merge_kernel` holds all of one query's candidates in registers.
_LOW_BITS = tl.constexpr(LOW_BITS)
_WEIGHT_SCALE = tl.constexpr(WEIGHT_SCALE)
_LARGEST_KEY = tl.constexpr(2**63 - 1)


def nearest(
    queries: Tensor, bank: Tensor, k: int, exclude: Tensor | None, labels: Tensor | None
) -> tuple[Tensor, Tensor]:
    """See `tiling.nearest`."""
    with launching_on(bank.device):
        keys = _find_candidates(queries, bank, k, exclude, labels, num_classes=LOW_BITS)
        similarities = keys.new_empty(queries.shape[0], k, dtype=torch.float32)
        ids = keys.new_empty(queries.shape[0], k)
        _merge(keys, similarities, ids, temperature=1.0)
    return similarities, ids


def vote(
    queries: Tensor, bank: Tensor, labels: Tensor, num_classes: int, k: int, temperature: float
) -> Tensor:
    """The winning class of each query. Rows labelled outside the classes do not vote."""
    with launching_on(bank.device):
        keys = _find_candidates(queries, bank, k, None, labels, num_classes)
        winners = keys.new_empty(queries.shape[0])
        _merge(keys, None, winners, temperature)
    return winners


def _find_candidates(
    queries: Tensor, bank: Tensor, k: int, exclude: Tensor | None, labels: Tensor | None, num_classes: int
) -> Tensor:
    """[queries, splits, k] keys: each query's best in each split of the bank."""
    query_count = queries.shape[0]
    row_count, width = bank.shape
    tile = FEW_QUERIES if query_count <= FEW_QUERIES["QUERIES"] else MANY_QUERIES
    query_blocks = blocks_of(query_count, tile["QUERIES"])
    splits_to_fill_card = 2 * card_of(bank.device).processors // query_blocks
    splits = max(1, min(splits_to_fill_card, blocks_of(row_count, tile["ROWS"]), _MOST_CANDIDATES // k))
    keys = bank.new_empty(query_count, splits, k, dtype=torch.int64)
    search_kernel[query_blocks, splits](
        queries.contiguous(),
        bank.contiguous(),
        exclude,
        labels,
        keys,
        query_count,
        row_count,
        k,
        num_classes,
        width,
        PRECISE=wants_fp32(),
        SLOTS=_slots(k),
        **tile,
    )
    return keys


def _merge(keys: Tensor, similarities: Tensor | None, ids: Tensor, temperature: float) -> None:
    # A search does not use the temperature, but Triton's launcher refuses None for a float.
    query_count, splits, k = keys.shape
    candidates = power_of_two(max(splits * k, 128))
    merge_kernel[(query_count,)](
        keys, similarities, ids, splits, k, temperature, SLOTS=_slots(k), CANDIDATES=candidates
    )


def _slots(k: int) -> int:
    """`k`, rounded up to a length that a Triton tensor can have."""
    return power_of_two(max(k, 8))


@triton.jit
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    return bits ^ ((bits >> 31) & _LOW_BITS)


@triton.jit
def _pack(similarities: tl.tensor, ids: tl.tensor) -> tl.tensor:
    bits = tl.where(similarities == 0, 0, similarities.to(tl.int32, bitcast=True))  # -0.0 ties with 0.0
    return (_flip_negatives(bits).to(tl.int64) << 32) + (_LOW_BITS - ids)


@triton.jit
def _similarities(keys: tl.tensor) -> tl.tensor:
    return _flip_negatives((keys >> 32).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _load(
    rows_ptr: tl.tensor, count: int, first: int, width: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """An fp32 tile of the first `count` rows, from column `first` on, padded with zeros."""
    rows = tl.arange(0, ROWS)[:, None]
    columns = first + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < count) & (columns < width)
    return tl.load(rows_ptr + (rows * width + columns), inside, 0.0).to(tl.float32)


@triton.jit
def _scales(rows_ptr: tl.tensor, count: int, width: int, ROWS: tl.constexpr) -> tl.tensor:
    """For each row, the power of two that brings it into fp16's range."""
    largest = tl.zeros([ROWS], tl.float32)
    for first in range(0, width, 64):
        largest = tl.maximum(largest, tl.max(tl.abs(_load(rows_ptr, count, first, width, ROWS, 64)), axis=1))
    scales, _ = scales_into_fp16(largest)
    return scales[:, None]


@triton.jit
def _inverse_lengths(squares: tl.tensor) -> tl.tensor:
    total = tl.sum(squares, axis=1)
    return tl.div_rn(1.0, tl.sqrt_rn(tl.where(total == 0, 1.0, total)))


@triton.jit(do_not_specialize=["query_count", "row_count", "k", "classes"])
def search_kernel(
    queries_ptr: tl.tensor,
    bank_ptr: tl.tensor,
    exclude_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    query_count: int,
    row_count: int,
    k: int,
    classes: int,
    width: int,
    PRECISE: tl.constexpr,
    SLOTS: tl.constexpr,
    QUERIES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Fills (queries, splits, k) `keys`, in no order. A split takes every `splits`-th tile of the bank."""
    part = tl.program_id(1)
    splits = tl.num_programs(1)
    # `own` is this program's block of queries.
    first_query = tl.program_id(0) * QUERIES
    own = first_query + tl.arange(0, QUERIES)
    own_count = query_count - first_query
    queries_ptr += first_query.to(tl.int64) * width
    own_scales = _scales(queries_ptr, own_count, width, QUERIES)
    own_squares = tl.zeros([QUERIES, COLUMNS], tl.float32)
    for first in range(0, width, COLUMNS):
        values = _load(queries_ptr, own_count, first, width, QUERIES, COLUMNS) * own_scales
        own_squares += values * values
    own_inverses = tl.where(own < query_count, _inverse_lengths(own_squares), float("nan"))

    slots = tl.arange(0, SLOTS)[None, :]
    nothing = _pack(tl.full([QUERIES, SLOTS], -float("inf"), tl.float32), 0)
    # The spare slots hold the largest key, so that they are never the worst and never replaced.
    best = tl.where(slots < k, nothing, _LARGEST_KEY)
    for first_row in range(part * ROWS, row_count, splits * ROWS):
        rows = first_row + tl.arange(0, ROWS)
        count = row_count - first_row
        rows_ptr = bank_ptr + tl.cast(first_row, tl.int64) * width
        scales = _scales(rows_ptr, count, width, ROWS)
        squares = tl.zeros([ROWS, COLUMNS], tl.float32)
        products = tl.zeros([QUERIES, ROWS], tl.float32)
        for first in range(0, width, COLUMNS):
            own_high, own_low = split(
                _load(queries_ptr, own_count, first, width, QUERIES, COLUMNS) * own_scales
            )
            scaled = _load(rows_ptr, count, first, width, ROWS, COLUMNS) * scales
            squares += scaled * scaled
            high, low = split(scaled)
            products += product(own_high, own_low, tl.trans(high), tl.trans(low), PRECISE)

        ids = rows
        allowed = rows < row_count
        if labels_ptr is not None:
            labels = tl.load(labels_ptr + rows, allowed, -1)
            ids = labels.to(tl.int32)
            allowed = (labels >= 0) & (labels < classes)
        # A row that is not allowed gets NaN cosines, like one that is not finite. They fail every comparison.
        inverses = tl.where(allowed, _inverse_lengths(squares), float("nan"))
        cosines = products * inverses[None, :] * own_inverses[:, None]
        wanted = cosines >= _similarities(tl.min(best, axis=1))[:, None]
        if exclude_ptr is not None:
            wanted &= tl.load(exclude_ptr + own, own < query_count, -1)[:, None] != rows[None, :]
        cosines = tl.where(wanted, cosines, -float("inf"))

        # Each round moves every query's best remaining pair into its worst slot. After the first tiles few
        # pairs are wanted, so there are few rounds.
        for _ in range(tl.minimum(tl.max(tl.sum(wanted.to(tl.int32), axis=1)), k)):
            largest = tl.max(cosines, axis=1)
            tied = cosines == largest[:, None]
            found = tl.min(tl.where(tied, ids[None, :], _LOW_BITS), axis=1)
            row = found
            if labels_ptr is not None:
                row = tl.min(
                    tl.where(tied & (ids[None, :] == found[:, None]), rows[None, :], _LOW_BITS), axis=1
                )
            cosines = tl.where(rows[None, :] == row[:, None], -float("inf"), cosines)
            worst = slots == tl.argmin(best, axis=1)[:, None]
            best = tl.where(worst, tl.maximum(best, _pack(largest, found)[:, None]), best)
    places = (own.to(tl.int64)[:, None] * splits + part) * k + slots
    tl.store(keys_ptr + places, best, (own < query_count)[:, None] & (slots < k))


@triton.jit(do_not_specialize=["splits", "k"])
def merge_kernel(
    keys_ptr: tl.tensor,
    similarities_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    splits: int,
    k: int,
    temperature: float,
    SLOTS: tl.constexpr,
    CANDIDATES: tl.constexpr,
) -> None:
    """Writes one query's `k` best similarities and ids, the best first.

    Without `similarities_ptr` it writes only the winner of their vote, as `ranking.tally` does.
    """
    query = tl.program_id(0).to(tl.int64)
    places = tl.arange(0, CANDIDATES)
    slots = tl.arange(0, SLOTS)
    keys = tl.load(keys_ptr + query * splits * k + places, places < splits * k, -_LARGEST_KEY)
    best = tl.zeros([SLOTS], tl.int64)
    for rank in range(k):
        best = tl.where(slots == rank, tl.max(keys), best)
        keys = tl.where(places == tl.argmax(keys, axis=0), -_LARGEST_KEY, keys)
    similarities = _similarities(best)
    found = (slots < k) & (similarities > -float("inf"))
    ids = tl.where(found, _LOW_BITS - (best & _LOW_BITS), -1)
    if similarities_ptr is not None:
        tl.store(similarities_ptr + query * k + slots, tl.where(found, similarities, float("nan")), slots < k)
        tl.store(ids_ptr + query * k + slots, ids, slots < k)
    else:
        similarities = tl.where(found, similarities, -2.0)
        weights = (tl.exp((similarities - tl.max(similarities)) / temperature) * _WEIGHT_SCALE).to(tl.int64)
        scores = tl.sum(
            tl.where(found[None, :] & (ids[:, None] == ids[None, :]), weights[None, :], 0), axis=1
        )
        tl.store(ids_ptr + query, tl.min(tl.where(scores == tl.max(scores), ids, _LOW_BITS)))
