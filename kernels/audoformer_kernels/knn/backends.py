"""Chooses and runs a kNN back end."""

import importlib.util

import torch
from torch import Tensor

from audoformer_kernels import cpp
from audoformer_kernels.knn import cpu_backend, faiss_backend, ranking, reference, tiling, torch_backend
from audoformer_kernels.selection import first_working
from audoformer_kernels.triton_support import card_of, has_triton, require_triton

_BACKENDS = ("reference", "torch", "cpu", "triton", "faiss")
TRITON_MAX_K = 32  # A program keeps its queries' neighbours in registers.
# `auto` gives FAISS a vote of at least this many pairs. With fewer, its launches outlast its products.
_FAISS_PAIRS = 1 << 26


def resolve_backend(device: torch.device, backend: str = "auto") -> str:
    """Names the back end that a large `knn_vote` runs on `device`, or raises if the one named cannot run."""
    if backend == "auto":
        has_faiss = device.type == "cuda" and importlib.util.find_spec("faiss") is not None
        if has_faiss and first_working("knn", device, ("faiss", "torch"), _trial) == "faiss":
            return "faiss"
        return _fused_or_torch(device)
    if backend not in _BACKENDS:
        raise ValueError(f"unknown kNN back end {backend!r}; choose from auto, {', '.join(_BACKENDS)}")
    if backend == "faiss":
        faiss_backend.require(device)
    elif backend == "triton":
        require_triton(device)
    elif backend == "cpu":
        cpp.require(device)
    return backend


def _fused_or_torch(device: torch.device) -> str:
    """The fastest back end on `device` other than FAISS."""
    if device.type == "cuda" and card_of(device).has_tensor_cores and has_triton():
        return first_working("knn", device, ("triton", "torch"), _trial)
    return "cpu" if cpp.runs_on(device) else "torch"


def obstacle(backend: str, queries: Tensor, bank: Tensor, k: int) -> str | None:
    """Why a back end that works on this device cannot serve this call, or None if it can."""
    if backend == "faiss":
        return faiss_backend.obstacle_to_call(bank.device, k)
    if backend == "triton" and k > TRITON_MAX_K:
        return f"the triton back end finds at most {TRITON_MAX_K} neighbours, but k is {k}"
    if backend in ("cpu", "triton") and not (
        queries.dtype in cpu_backend.DTYPES and bank.dtype in cpu_backend.DTYPES
    ):
        return f"the {backend} back end takes fp32, fp16 or bf16 rows, got {queries.dtype} and {bank.dtype}"
    return None


def choose(backend: str, queries: Tensor, bank: Tensor, k: int, *, faiss_first: bool = False) -> str:
    """The back end for this call. Raises if one that is named cannot serve it."""
    if backend != "auto":
        resolve_backend(bank.device, backend)
        problem = obstacle(backend, queries, bank, k)
        if problem:
            raise ValueError(f"{problem}; use the torch back end")
        return backend
    if faiss_first and not obstacle("faiss", queries, bank, k):
        backend = resolve_backend(bank.device)
    else:
        backend = _fused_or_torch(bank.device)
    return "torch" if obstacle(backend, queries, bank, k) else backend


def nearest(
    backend: str, queries: Tensor, bank: Tensor, k: int, exclude: Tensor | None, labels: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Runs a back end's search. `tiling.nearest` describes the arguments and the results."""
    if backend == "cpu":
        return cpu_backend.nearest(queries, bank, k, exclude, labels)
    if backend == "triton":
        import audoformer_kernels.knn.triton_backend as triton_backend

        return triton_backend.nearest(queries, bank, k, exclude, labels)
    search = faiss_backend.search if backend == "faiss" else torch_backend.search
    return tiling.nearest(search, queries, bank, k, exclude, labels)


def search(
    queries: Tensor, bank: Tensor, k: int, exclude: Tensor | None, backend: str
) -> tuple[Tensor, Tensor]:
    """The work of `knn_search`, after its arguments' types and shapes have been checked."""
    dtype = torch.float64 if torch.float64 in (queries.dtype, bank.dtype) else torch.float32
    if backend == "auto" and dtype == torch.float64:
        backend = "reference"
    neighbours_needed = k
    if backend == "faiss" and exclude is not None:
        neighbours_needed += 1  # FAISS finds the excluded row too, and it is dropped afterwards.
    # `auto` does not take FAISS here: copying the bank at unit length costs more than a batch's search.
    backend = choose(backend, queries, bank, neighbours_needed)
    if queries.shape[0] == 0:
        return queries.new_empty(0, k, dtype=dtype), queries.new_empty(0, k, dtype=torch.int64)
    if exclude is not None:
        exclude = exclude.long().contiguous()
        # On a GPU this check would stall the host; there, such an entry excludes nothing.
        if exclude.is_cpu:
            least, most = map(int, exclude.aminmax())
            if least < -1 or most >= len(bank):
                raise ValueError(
                    f"exclude runs from {least} to {most}, but bank has {len(bank)} rows; -1 excludes none"
                )
    if backend == "reference":
        return ranking.mark_missing(*reference.knn_search(queries, bank, k, exclude))
    similarities, index = nearest(backend, queries, bank, k, exclude, None)
    if dtype == torch.float64:
        similarities = similarities.double()
    return similarities, index


def vote(
    queries: Tensor, bank: Tensor, labels: Tensor, num_classes: int, k: int, temperature: float, backend: str
) -> Tensor:
    """The work of `knn_vote`, after its arguments' types and shapes have been checked."""
    k = min(k, bank.shape[0])
    pairs = queries.shape[0] * bank.shape[0]
    backend = choose(backend, queries, bank, k, faiss_first=pairs >= _FAISS_PAIRS)
    if pairs == 0:
        return torch.full((len(queries),), -1, device=queries.device)

    labels = labels.long().contiguous()
    # On a GPU this check would stall the host; there, such rows do not vote.
    if labels.is_cpu and labels.max() >= num_classes:
        raise ValueError(f"bank_labels holds {int(labels.max())}, but num_classes is {num_classes}")
    if backend == "triton":
        import audoformer_kernels.knn.triton_backend as triton_backend

        return triton_backend.vote(queries, bank, labels, num_classes, k, float(temperature))
    labels = labels.masked_fill(labels >= num_classes, -1)
    if backend == "reference":
        return reference.knn_vote(queries, bank, labels, num_classes, k, temperature)
    similarities, voters_labels = nearest(backend, queries, bank, k, None, labels)
    return ranking.tally(similarities, voters_labels, num_classes, temperature)


def _trial(backend: str, device: torch.device, generator: torch.Generator) -> list[Tensor]:
    # Each query is made of two rows, one clearly the nearer, so that rounding cannot change a result.
    bank = torch.randn(140, 256, generator=generator, device="cpu", dtype=torch.float32).to(device)
    queries = bank[:70] + 0.6 * bank[70:]
    row_numbers = torch.arange(140, device=device)
    return [
        *search(queries, bank, 2, None, backend),
        *search(queries[:9], bank, 1, row_numbers[:9], backend),
        vote(queries[:9], bank, row_numbers % 8, 8, 5, 0.07, backend),
    ]
