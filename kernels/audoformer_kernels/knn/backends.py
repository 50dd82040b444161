"""Chooses and runs a kNN back end."""

import importlib.util
import sys

import torch
from torch import Tensor

from audoformer_kernels.knn import faiss_backend, reference, tiling, torch_backend
from audoformer_kernels.selection import first_working

_BACKENDS = ("reference", "torch", "faiss")


def resolve_backend(device: torch.device, backend: str = "auto") -> str:
    """Names the back end that `knn_vote` runs on `device`, or raises if the one asked for cannot run."""
    if backend == "auto":
        if _faiss_is_preferred(device) and importlib.util.find_spec("faiss") is not None:
            return first_working("knn_vote", device, ("faiss", "torch"), _trial)
        return "torch"
    if backend not in _BACKENDS:
        raise ValueError(f"unknown kNN back end {backend!r}; choose from auto, {', '.join(_BACKENDS)}")
    if backend == "faiss":
        faiss_backend.require(device)
    return backend


def search(
    queries: Tensor, bank: Tensor, k: int, exclude: Tensor | None, backend: str
) -> tuple[Tensor, Tensor]:
    dtype = reference.working_dtype(queries, bank)
    if backend == "auto":
        # FAISS needs a copy of the bank at unit length, which for a batch costs more than the search.
        backend = "reference" if dtype == torch.float64 else "torch"
    backend = resolve_backend(queries.device, backend)
    if len(queries) == 0:
        return queries.new_empty(0, k, dtype=dtype), queries.new_empty(0, k, dtype=torch.int64)
    # On a GPU this check would stall the host; there, such an entry excludes nothing.
    if (
        exclude is not None
        and exclude.is_cpu
        and not -1 <= int(exclude.min()) <= int(exclude.max()) < len(bank)
    ):
        span = f"{int(exclude.min())} to {int(exclude.max())}"
        raise ValueError(f"exclude runs from {span}, but bank has {len(bank)} rows; -1 excludes none")

    if backend == "reference":
        similarities, index = reference.knn_search(queries, bank, k, exclude)
    else:
        similarities, index = tiling.knn_search(queries, bank, k, exclude, by_faiss=backend == "faiss")
    missing = (similarities < -2) | ~queries.isfinite().all(dim=1, keepdim=True)
    return similarities.to(dtype).masked_fill(missing, torch.nan), index.masked_fill(missing, -1)


def vote(
    queries: Tensor, bank: Tensor, labels: Tensor, num_classes: int, k: int, temperature: float, backend: str
) -> Tensor:
    device = queries.device
    k = min(k, len(bank))
    if backend == "auto" and faiss_backend.obstacle_to_call(device, k):
        backend = "torch"
    backend = resolve_backend(device, backend)
    if len(queries) == 0 or len(bank) == 0:
        return torch.full((len(queries),), -1, device=device)

    labels = labels.long()
    # On a GPU this check would stall the host; there, such rows do not vote.
    if device.type == "cpu" and labels.max() >= num_classes:
        raise ValueError(f"bank_labels holds {int(labels.max())}, but num_classes is {num_classes}")
    labels = labels.masked_fill(labels >= num_classes, -1)

    if backend == "reference":
        return reference.knn_vote(queries, bank, labels, num_classes, k, temperature)
    nearest = faiss_backend.search if backend == "faiss" else torch_backend.search
    return tiling.knn_vote(queries, bank, labels, num_classes, k, temperature, nearest)


def _faiss_is_preferred(device: torch.device) -> bool:
    if device.type == "cpu":
        # FAISS measured a little faster with AVX2, and half as fast with AVX-512.
        return sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() == "AVX2"
    return device.type == "cuda"


def _trial(backend: str, device: torch.device, generator: torch.Generator) -> list[Tensor]:
    # Tight clusters, so that rounding cannot change a vote.
    centres = torch.randn(8, 64, generator=generator, device="cpu")
    labels = torch.arange(256, device="cpu") % 8
    rows = (centres[labels] + 0.1 * torch.randn(256, 64, generator=generator, device="cpu")).to(device)
    return [vote(rows[:32], rows[32:], labels[32:].to(device), 8, 5, 0.07, backend)]
