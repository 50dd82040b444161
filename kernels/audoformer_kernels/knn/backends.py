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


def run(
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
    search = faiss_backend.search if backend == "faiss" else torch_backend.search
    return tiling.knn_vote(queries, bank, labels, num_classes, k, temperature, search)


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
    return [run(rows[:32], rows[32:], labels[32:].to(device), 8, 5, 0.07, backend)]
