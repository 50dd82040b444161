"""Memory grows with the rows, not with their square."""

import pytest
import torch

from audoformer_kernels.mmd import reference
from benchmarks.harness.memory import can_measure_memory, peak_mib
from tests.kernels.mmd.cases import make_case


@pytest.mark.parametrize(
    ("backend", "device", "rows"),
    [
        ("cpu", "cpu", 20000),
        ("reference", "cpu", 2500),
        pytest.param("triton", "cuda", 20000, marks=pytest.mark.gpu),
        pytest.param("reference", "cuda", 3000, marks=pytest.mark.gpu),
    ],
)
def test_far_less_than_one_matrix_of_pairs(monkeypatch, backend, device, rows):
    device = torch.device(device)
    if not can_measure_memory(device):
        pytest.skip("measuring the CPU's peak memory needs Linux")
    monkeypatch.setattr(reference, "PAIRS_PER_CHUNK", 2**17)
    make_case("plain", 300, 300, 8).to(device).run(backend=backend)  # Loads what a first call loads.
    case = make_case("plain", rows, rows, 8).to(device)
    one_matrix_mib = (2 * rows) ** 2 * 4 / 2**20
    assert peak_mib(lambda: case.run(backend=backend), device) < min(one_matrix_mib / 4, 400)
