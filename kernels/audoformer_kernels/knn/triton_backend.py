"""The `triton` back end, in two launches: rank each tile of products in registers, then merge and vote.

Keys are those of `ranking.pack`. They are totally ordered, so no result depends on how the bank is split.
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
_MOST_CANDIDATES = 2048  # of one query, which a program merges in its registers
_LOW_BITS = tl.constexpr(LOW_BITS)
_WEIGHT_SCALE = tl.constexpr(WEIGHT_SCALE)
_LAST = tl.constexpr(2**63 - 1)


def nearest(
    queries: Tensor,
    bank: Tensor,
    k: int,
    exclude: Tensor | None,
    labels: Tensor | None,
    classes: int = LOW_BITS,
    temperature: float | None = None,
) -> tuple[Tensor, Tensor]:
    """See `tiling.nearest`. Labels count if under `classes`. Given a `temperature`, ids are the winners."""
    count, (rows, width), device = queries.shape[0], bank.shape, bank.device
    tile = FEW_QUERIES if count <= FEW_QUERIES["QUERIES"] else MANY_QUERIES
    blocks, slots = blocks_of(count, tile["QUERIES"]), power_of_two(max(k, 8))
    evenly = 2 * card_of(device).processors // blocks
    splits = max(1, min(evenly, blocks_of(rows, tile["ROWS"]), _MOST_CANDIDATES // k))
    keys = bank.new_empty(count, splits * k, dtype=torch.int64)
    with launching_on(device):
        given = queries.contiguous(), bank.contiguous(), exclude, labels, keys
        search_kernel[blocks, splits](*given, count, rows, k, classes, width, wants_fp32(), slots, **tile)
        similarities = keys.new_empty(count, k, dtype=torch.float32)
        ids = keys.new_empty((count, k) if temperature is None else count)
        merge_kernel[(count,)](
            keys,
            similarities,
            ids,
            splits,
            k,
            1.0 if temperature is None else temperature,  # Triton's launcher refuses None for a float.
            VOTE=temperature is not None,
            SLOTS=slots,
            CANDIDATES=power_of_two(max(splits * k, 128)),
        )
    return similarities, ids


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
    rows, columns = tl.arange(0, ROWS)[:, None], first + tl.arange(0, COLUMNS)[None, :]
    return tl.load(rows_ptr + (rows * width + columns), (rows < count) & (columns < width), 0.0).to(
        tl.float32
    )


@triton.jit
def _scales(rows_ptr: tl.tensor, count: int, width: int, ROWS: tl.constexpr) -> tl.tensor:
    """Each row's power of two into fp16's range, where its squares neither overflow nor vanish."""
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
    first_query, part, splits = tl.program_id(0) * QUERIES, tl.program_id(1), tl.num_programs(1)
    own, own_count = first_query + tl.arange(0, QUERIES), query_count - first_query
    queries_ptr += first_query.to(tl.int64) * width
    own_scales = _scales(queries_ptr, own_count, width, QUERIES)
    own_squares = tl.zeros([QUERIES, COLUMNS], tl.float32)
    for first in range(0, width, COLUMNS):
        values = _load(queries_ptr, own_count, first, width, QUERIES, COLUMNS) * own_scales
        own_squares += values * values
    own_inverses = tl.where(own < query_count, _inverse_lengths(own_squares), float("nan"))

    slots = tl.arange(0, SLOTS)[None, :]
    nothing = _pack(tl.full([QUERIES, SLOTS], -float("inf"), tl.float32), 0)
    best = tl.where(slots < k, nothing, _LAST)
    for first_row in range(part * ROWS, row_count, splits * ROWS):
        rows, count = first_row + tl.arange(0, ROWS), row_count - first_row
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

        ids, allowed = rows, rows < row_count
        if labels_ptr is not None:
            labels = tl.load(labels_ptr + rows, allowed, -1)
            ids, allowed = labels.to(tl.int32), (labels >= 0) & (labels < classes)
        # NaN marks a barred pair, as it does a row that is not finite.
        inverses = tl.where(allowed, _inverse_lengths(squares), float("nan"))
        cosines = products * inverses[None, :] * own_inverses[:, None]
        wanted = cosines >= _similarities(tl.min(best, axis=1))[:, None]
        if exclude_ptr is not None:
            wanted &= tl.load(exclude_ptr + own, own < query_count, -1)[:, None] != rows[None, :]
        cosines = tl.where(wanted, cosines, -float("inf"))

        # Few pairs beat a query's worst once the first tiles are past, so there are few rounds.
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
    VOTE: tl.constexpr,
    SLOTS: tl.constexpr,
    CANDIDATES: tl.constexpr,
) -> None:
    """Sorts one query's best keys. With `VOTE`, it then does what `ranking.tally` does."""
    query, places, slots = tl.program_id(0).to(tl.int64), tl.arange(0, CANDIDATES), tl.arange(0, SLOTS)
    keys = tl.load(keys_ptr + query * splits * k + places, places < splits * k, -_LAST)
    best = tl.zeros([SLOTS], tl.int64)
    for rank in range(k):
        best = tl.where(slots == rank, tl.max(keys), best)
        keys = tl.where(places == tl.argmax(keys, axis=0), -_LAST, keys)
    similarities = _similarities(best)
    found = (slots < k) & (similarities > -float("inf"))
    ids = tl.where(found, _LOW_BITS - (best & _LOW_BITS), -1)
    if not VOTE:
        tl.store(similarities_ptr + query * k + slots, tl.where(found, similarities, float("nan")), slots < k)
        tl.store(ids_ptr + query * k + slots, ids, slots < k)
    else:
        similarities = tl.where(found, similarities, -2.0)
        weights = (tl.exp((similarities - tl.max(similarities)) / temperature) * _WEIGHT_SCALE).to(tl.int64)
        scores = tl.sum(
            tl.where(found[None, :] & (ids[:, None] == ids[None, :]), weights[None, :], 0), axis=1
        )
        tl.store(ids_ptr + query, tl.min(tl.where(scores == tl.max(scores), ids, _LOW_BITS)))
