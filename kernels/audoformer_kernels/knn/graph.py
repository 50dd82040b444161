"""The k-nearest-neighbour graph of a set of rows, by exact search."""

import torch
from torch import Tensor

from audoformer_kernels.knn import backends


def nearest_others(rows: Tensor, k: int, backend: str) -> tuple[Tensor, Tensor]:
    """For each row, the cosines and the indices of its `k` nearest other rows, the nearest first.

    `backend` is a result of `resolve_backend`. If it cannot serve this call, the `torch` back end does.
    """
    if backends.obstacle(backend, rows, rows, k + 1):  # FAISS finds the row itself too
        backend = "torch"
    own_index = torch.arange(len(rows), device=rows.device)
    return backends.search(rows, rows, k, own_index, backend)
