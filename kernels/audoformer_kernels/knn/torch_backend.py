"""Cosine search by tiled matrix products."""

import torch
from torch import Tensor

from audoformer_kernels.knn import ranking

_GROUP = 32
# A CPU wants the products to stay in its cache; a GPU wants few launches.
_CPU_PRODUCTS = 1 << 22
_GPU_PRODUCTS = 1 << 26


def search(queries: Tensor, rows: Tensor, lengths: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """A `tiling.Search`. Ties go to the earlier row."""
    products_at_once = _CPU_PRODUCTS if queries.is_cpu else _GPU_PRODUCTS
    keys = []
    for tile in queries.split(max(1, products_at_once // len(rows))):
        cosines = inner_products(tile, rows).div_(lengths.T).nan_to_num_(-torch.inf)
        keys.append(_best_keys(cosines, k))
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


def _best_keys(cosines: Tensor, k: int) -> Tensor:
    """The keys of each row's `k` largest cosines, in no order."""
    columns = torch.arange(cosines.shape[1], device=cosines.device)
    groups = len(columns) // _GROUP
    if groups > k:
        # A maximum is far cheaper than `topk`. So the columns are cut into groups, and `topk` sees only the k
        # groups with the largest maxima, and the columns that were left over.
        maxima = cosines[:, : groups * _GROUP].unflatten(1, (groups, _GROUP)).amax(dim=2)
        best_groups = ranking.pack(maxima, columns[:groups]).topk(k, sorted=False).indices
        in_best_groups = (best_groups[:, :, None] * _GROUP + columns[:_GROUP]).flatten(1)
        left_over = columns[groups * _GROUP :].expand(len(cosines), -1)
        columns = torch.cat([in_best_groups, left_over], dim=1)
        cosines = cosines.gather(1, columns)
    return ranking.pack(cosines, columns).topk(k, sorted=False).values
