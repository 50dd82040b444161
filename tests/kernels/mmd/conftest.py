from typing import NamedTuple

import pytest
import torch


class Placement(NamedTuple):
    backend: str
    device: str

    def run(self, case, **options):
        return tuple(value.cpu() for value in case.to(self.device).run(backend=self.backend, **options))


def _placements():
    yield pytest.param(Placement("reference", "cpu"), id="reference")
    yield pytest.param(Placement("cpu", "cpu"), id="cpu")
    # With a card, Triton compiles for it instead of interpreting.
    if not torch.cuda.is_available():
        yield pytest.param(Placement("triton", "cpu"), id="triton-interpreted")
    for backend in ("reference", "triton"):
        yield pytest.param(Placement(backend, "cuda"), id=f"{backend}-cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=list(_placements()))
def placement(request):
    """Each back end, on each device where it runs."""
    if request.param.backend == "triton":
        pytest.importorskip("triton")
    return request.param


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
