"""Cosine search by FAISS, on the tensors' own memory.

Raw pointers stand in for `faiss.contrib.torch_utils`, whose import changes FAISS for the whole process.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_GPU_MAX_K = 2048
# FAISS keeps any of several equal rows. A few more than k let the vote give such a tie to the lower class.
_SPARE_NEIGHBOURS = 11
# FAISS has no mask, and dropping rows would stall a GPU's host. So each row gets an extra coordinate, which
# gives a row that may not be returned this similarity to every query.
_MASKED_SIMILARITY = -4.0
# FAISS would otherwise set aside up to 1.5 GiB of the card for good.
_GPU_SCRATCH_BYTES = 256 << 20

_gpu_lock = threading.Lock()


def require(device: torch.device) -> None:
    """Raises unless FAISS can search on `device`."""
    try:
        import faiss
    except ImportError as error:
        raise ImportError(
            f"the faiss back end needs FAISS: pip install faiss-gpu (Linux) or faiss-cpu ({error})"
        ) from error
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"FAISS cannot search on {device}; use the torch back end")
    # Without these checks FAISS aborts the process.
    if device.type == "cuda" and faiss.get_num_gpus() <= (device.index or 0):
        raise ValueError(f"this FAISS cannot see {device}; install faiss-gpu or use the torch back end")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (7, 0):
        raise ValueError(f"faiss-gpu has no code for a card as old as {device}; use the torch back end")


def obstacle_to_call(device: torch.device, k: int) -> str | None:
    """Why FAISS, though it works on `device`, cannot serve this call."""
    if device.type != "cuda":
        return None
    if k > _GPU_MAX_K:
        return f"FAISS finds at most {_GPU_MAX_K} neighbours on a GPU, but k is {k}"
    if torch.cuda.is_current_stream_capturing():
        return "FAISS cannot run during CUDA graph capture"
    return None


def search(queries: Tensor, rows: Tensor, lengths: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """A `tiling.Search`."""
    queries, finite_queries = _padded(queries)
    rows, finite_rows = _padded(rows / lengths)
    queries[:, -1].fill_(1.0)
    rows[:, -1].masked_fill_(~finite_rows, _MASKED_SIMILARITY)
    count = min(k + _SPARE_NEIGHBOURS, len(rows), max(k, _GPU_MAX_K))
    products = queries.new_empty(len(queries), count)
    index = torch.empty_like(products, dtype=torch.int64)
    if queries.is_cuda:
        _search_gpu(queries, rows, products, index)
    else:
        _search_cpu(queries, rows, products, index)
    return products.masked_fill_(~finite_queries[:, None], _MASKED_SIMILARITY), index


def _padded(unit_rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the rows with NaN replaced and columns of zeros added, and a mask of those that had no NaN.

    At least one column is added, and the new width is a multiple of the 16 bytes that suit cuBLAS.
    """
    padded = torch.nn.functional.pad(unit_rows, (0, 4 - unit_rows.shape[1] % 4))
    return padded.nan_to_num(), ~padded.sum(dim=1).isnan()


def _search_cpu(queries: Tensor, rows: Tensor, products: Tensor, index: Tensor) -> None:
    import faiss

    sizes = (rows.shape[1], len(queries), len(rows), index.shape[1])
    faiss.knn_inner_product(_pointer(queries), _pointer(rows), *sizes, _pointer(products), _pointer(index))


def _search_gpu(queries: Tensor, rows: Tensor, products: Tensor, index: Tensor) -> None:
    import faiss

    with _on_torch_stream(queries.device) as resources:
        faiss.bfKnn(resources, _gpu_request(queries, rows, products, index))


@contextmanager
def _on_torch_stream(device: torch.device) -> Iterator[Any]:
    """Yields FAISS's GPU resources, set to queue their work on PyTorch's current stream."""
    import faiss

    with _gpu_lock, torch.cuda.device(device):
        resources = _gpu_resources()
        handle = torch.cuda.current_stream().cuda_stream
        stream = faiss.cast_integer_to_cudastream_t(handle)  # type: ignore[attr-defined, unused-ignore]
        resources.setDefaultStream(device.index, stream)
        yield resources


def _gpu_request(queries: Tensor, rows: Tensor, products: Tensor, index: Tensor) -> Any:
    import faiss

    request = faiss.GpuDistanceParams()
    request.metric = faiss.METRIC_INNER_PRODUCT
    request.k = index.shape[1]
    request.dims = rows.shape[1]
    request.vectors = _pointer(rows)
    request.vectorType = faiss.DistanceDataType_F32
    request.vectorsRowMajor = True
    request.numVectors = len(rows)
    request.queries = _pointer(queries)
    request.queryType = faiss.DistanceDataType_F32
    request.queriesRowMajor = True
    request.numQueries = len(queries)
    request.outDistances = _pointer(products)
    request.outIndices = _pointer(index)
    request.outIndicesType = faiss.IndicesDataType_I64
    request.device = queries.get_device()
    request.use_cuvs = False
    return request


@functools.cache
def _gpu_resources() -> Any:
    import faiss

    resources = faiss.StandardGpuResources()
    resources.setTempMemory(_GPU_SCRATCH_BYTES)
    resources.setPinnedMemory(0)
    return resources


def _pointer(tensor: Tensor) -> Any:
    import faiss

    cast = faiss.cast_integer_to_float_ptr if tensor.is_floating_point() else faiss.cast_integer_to_idx_t_ptr
    return cast(tensor.data_ptr())
