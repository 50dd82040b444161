"""Every row's nearest other rows."""

import torch
from torch import Tensor

from audoformer_kernels.knn import approximate, faiss_backend, torch_backend

_ROWS_AT_ONCE = 16_384
_EXACT_ROWS = 32_768  # up to here an exact search is about as fast (benchmarks/large_targets.py)
_MOST_APPROXIMATE = 64  # neighbours; refining a longer list costs more than it saves


def neighbour_graph(rows: Tensor, k: int, backend: str) -> tuple[Tensor, Tensor, float | None]:
    """As `nearest_others`, for unit rows; and a sample's recall, if the search was approximate."""
    if len(rows) > _EXACT_ROWS and k <= _MOST_APPROXIMATE and backend != "reference":
        with torch.autocast(rows.device.type, enabled=False):
            if found := approximate.nearest_others(rows.contiguous(), k, backend):
                return found
    return *nearest_others(rows, k, backend), None


def nearest_others(rows: Tensor, k: int, backend: str) -> tuple[Tensor, Tensor]:
    """[N, k] inner products, the largest first, and their rows.

    Takes finite fp32 rows, a `k` below N, and a back end that `resolve_backend` named.
    """
    rows = rows.contiguous()
    # A row finds itself too, so one more is asked for, which may be one past FAISS's limit.
    if backend == "faiss" and faiss_backend.obstacle_to_call(rows.device, k + 1):
        backend = "torch"
    search = {"reference": _plain_search, "torch": torch_backend.search, "faiss": faiss_backend.search}
    starts, found = range(0, len(rows), _ROWS_AT_ONCE), []
    for first, queries in zip(starts, rows.split(_ROWS_AT_ONCE), strict=True):
        own = torch.arange(first, first + len(queries), device=rows.device)[:, None]
        best, best_index = queries.new_empty(len(queries), 0), own[:, :0]
        for start, bank in zip(starts, rows.split(_ROWS_AT_ONCE), strict=True):
            products, index = search[backend](queries, bank, min(k + 1, len(bank)))
            products = products.masked_fill(index + start == own, -torch.inf)
            best, order = torch.cat([best, products], dim=1).topk(k)
            best_index = torch.cat([best_index, index + start], dim=1).gather(1, order)
        found.append((best, best_index))
    products, index = map(torch.cat, zip(*found, strict=True))
    return products, index


def _plain_search(queries: Tensor, rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
    best = [(tile @ rows.T).topk(k) for tile in queries.split(1024)]
    return torch.cat([part.values for part in best]), torch.cat([part.indices for part in best])
