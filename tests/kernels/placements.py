"""Where each back end can run in this process, as pytest parameters."""

import pytest
import torch

from audoformer_kernels.knn.backends import obstacle

# With a card, Triton compiles for it. Without one it interprets, on CPU tensors.
TRITON_DEVICE = (
    pytest.param("cuda", marks=pytest.mark.gpu) if torch.cuda.is_available() else pytest.param("cpu")
)


def placements(*backends):
    """(backend, device) parameters."""
    pairs = []
    for backend in backends:
        if backend != "triton" or not torch.cuda.is_available():
            pairs.append(pytest.param(backend, "cpu"))
        if backend != "cpu":
            pairs.append(pytest.param(backend, "cuda", marks=pytest.mark.gpu))
    return pairs


def skip_if_beyond(backend, queries, bank, k):
    """Skips a case that the back end refuses: float64 rows, or more neighbours than Triton keeps."""
    reason = obstacle(backend, torch.as_tensor(queries), torch.as_tensor(bank), k)
    if reason and backend != "faiss":
        pytest.skip(reason)
