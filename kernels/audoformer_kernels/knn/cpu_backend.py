"""The `cpu` back end: a binding of the C++ search in `csrc/`."""

import torch
from torch import Tensor

from audoformer_kernels import cpp

DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # in the order of `RowType` in csrc/knn.h


def nearest(
    queries: Tensor, bank: Tensor, k: int, exclude: Tensor | None, labels: Tensor | None
) -> tuple[Tensor, Tensor]:
    """See `tiling.nearest`."""
    query_count = queries.shape[0]
    bank_rows, width = bank.shape
    bank = bank.contiguous()
    # The bf16 code path reads the bank in place, two values at a time.
    bf16_rows = queries.dtype == bank.dtype == torch.bfloat16 and width % 2 == 0 and bank.data_ptr() % 4 == 0
    queries = queries.float().contiguous()
    similarities = queries.new_empty(query_count, k)
    ids = queries.new_empty(query_count, k, dtype=torch.int64)
    arrays = map(cpp.address, (queries, bank, exclude, labels, similarities, ids))
    bank_type = DTYPES.index(bank.dtype)
    cpp.call("audoformer_knn", *arrays, query_count, bank_rows, width, k, bank_type, bf16_rows=bf16_rows)
    return similarities, ids
