"""Work on a large target a few thousand rows at a time, so that no temporary is as large as the target."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer_kernels.knn.torch_backend import inner_products

_LARGE = 8192  # up to this many rows, nothing is sampled or shortened to save time or memory
# A CPU wants a tile to stay in its cache; a GPU wants few launches.
_CPU_ROWS = 2048
_GPU_ROWS = 32_768
_SMALL_PRODUCT = 1 << 27  # multiplications, below which oneDNN's set-up outweighs its speed


def is_large(rows: Tensor) -> bool:
    return len(rows) > _LARGE


def tiles(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Views of the same rows of each."""
    rows = _CPU_ROWS if tensors[0].is_cpu else _GPU_ROWS
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


def by_rows(function: Callable[..., Tensor], *tensors: Tensor, out: Tensor | None = None) -> Tensor:
    """`function(*tensors)`, where it treats each row alone. `out` may be one of the `tensors`."""
    start = 0
    for parts in tiles(*tensors):
        result = function(*parts)
        if out is None:
            if len(result) == len(tensors[0]):
                return result
            out = result.new_empty(len(tensors[0]), *result.shape[1:])
        out[start : start + len(result)] = result
        start += len(result)
    assert out is not None
    return out


def total(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`function(*tensors)`, where it is a sum over the rows."""
    terms = (function(*parts) for parts in tiles(*tensors))
    return sum(terms, next(terms))


def product(rows: Tensor, matrix: Tensor) -> Tensor:
    """`rows @ matrix`, by the faster library."""
    if rows.numel() * matrix.shape[1] < _SMALL_PRODUCT or rows.dtype != torch.float32:
        return rows @ matrix
    return inner_products(rows, matrix.T)


def chosen(values: Tensor, rows: Tensor) -> Tensor:
    """`values[rows]` for sorted, distinct `rows`; not a copy if those are all."""
    return values if len(rows) == len(values) else values[rows]


def class_sums(values: Tensor, labels: Tensor, classes: int) -> Tensor:
    """[classes, columns]. Not by index_add, whose sums on a GPU differ from run to run."""
    sizes = labels.bincount(minlength=classes)
    return F.embedding_bag(labels.argsort(stable=True), values, sizes.cumsum(dim=0) - sizes, mode="sum")
