"""Inner-product search by tiled matrix products."""

import torch
from torch import Tensor

from audoformer_kernels.knn import ranking

_GROUP = 64
# A CPU wants the products to stay in its cache; a GPU wants few launches.
_CPU_PRODUCTS = 1 << 22
_GPU_PRODUCTS = 1 << 26


def search(queries: Tensor, rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each query's `k` largest inner products and their rows; of equal rows, the earlier."""
    columns = -(-len(rows) // _GROUP) * _GROUP
    step = max(1, (_CPU_PRODUCTS if queries.is_cpu else _GPU_PRODUCTS) // columns)
    buffer = queries.new_empty(min(step, len(queries)), columns)
    buffer[:, len(rows) :].fill_(-torch.inf)
    keys = []
    for tile in queries.split(step):
        products = buffer[: len(tile)]
        torch.mm(tile, rows.T, out=products[:, : len(rows)])
        keys.append(_best_keys(products.view(len(tile), -1, _GROUP), k))
    return ranking.unpack(torch.cat(keys))


def _best_keys(groups: Tensor, k: int) -> Tensor:
    # The k best lie in the k groups with the best maxima, and a maximum is far cheaper than topk.
    numbers = torch.arange(groups.shape[1], device=groups.device)
    chosen = ranking.pack(groups.amax(dim=2), numbers).topk(min(k, len(numbers)), sorted=False).indices
    chosen = chosen[:, :, None]
    candidates = groups.gather(1, chosen.expand(-1, -1, _GROUP))
    columns = chosen * _GROUP + torch.arange(_GROUP, device=groups.device)
    return ranking.pack(candidates, columns).flatten(1).topk(k, sorted=False).values
