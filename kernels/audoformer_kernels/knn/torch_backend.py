"""Inner-product search by tiled matrix products."""

import torch
from torch import Tensor

from audoformer_kernels.knn import ranking

_GROUP = 32
# A CPU wants the products to stay in its cache; a GPU wants few launches.
_CPU_PRODUCTS = 1 << 22
_GPU_PRODUCTS = 1 << 26


def search(queries: Tensor, rows: Tensor, k: int, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each query's `k` largest inner products and their rows; of equal rows, the earlier.

    With the rows' `lengths` the products are divided by them, and rows that are not finite come last.
    """
    count, keys = len(rows), []
    if count % _GROUP and len(queries) > rows.shape[1]:  # the rows are then less to pad than the products
        rows = torch.nn.functional.pad(rows, (0, 0, 0, -count % _GROUP))
    for tile in queries.split(max(1, (_CPU_PRODUCTS if queries.is_cpu else _GPU_PRODUCTS) // count)):
        products = inner_products(tile, rows)
        if lengths is not None:
            products[:, :count].div_(lengths).nan_to_num_(-torch.inf)
        if len(rows) % _GROUP:
            products = torch.nn.functional.pad(products, (0, -count % _GROUP))
        products[:, count:].fill_(-torch.inf)
        keys.append(_best_keys(products.view(len(tile), -1, _GROUP), k))
    return ranking.unpack(torch.cat(keys))


def inner_products(queries: Tensor, rows: Tensor) -> Tensor:
    with torch.autocast(queries.device.type, enabled=False):
        if queries.is_cpu and _has_onednn():
            # `@` goes to MKL, which is slower on AMD processors. This is the op that Inductor calls.
            return torch.ops.mkldnn._linear_pointwise(queries, rows, None, "none", [], "")
        return queries @ rows.T


def _has_onednn() -> bool:
    on_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return on_x86 and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def _best_keys(groups: Tensor, k: int) -> Tensor:
    # The k best lie in the k groups with the best maxima, and a maximum is far cheaper than topk.
    numbers = torch.arange(groups.shape[1], device=groups.device)
    chosen = ranking.pack(groups.amax(dim=2), numbers).topk(min(k, len(numbers)), sorted=False).indices
    chosen = chosen[:, :, None]
    candidates = groups.gather(1, chosen.expand(-1, -1, _GROUP))
    columns = chosen * _GROUP + torch.arange(_GROUP, device=groups.device)
    return ranking.pack(candidates, columns).flatten(1).topk(k, sorted=False).values
