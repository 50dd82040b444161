import pytest
import torch
import torch.nn.functional as F

from audoformer_kernels.knn.graph import nearest_others
from tests.kernels.placements import placements


def unit_rows(count):
    return F.normalize(torch.randn(count, 33, generator=torch.Generator().manual_seed(0)))


def assert_exact(rows, k, cosines, indices):
    matrix = (rows @ rows.T).fill_diagonal_(-torch.inf)
    torch.testing.assert_close(cosines, matrix.topk(k).values)
    torch.testing.assert_close(cosines, matrix.gather(1, indices))
    assert (indices.sort().values.diff() > 0).all()


@pytest.mark.parametrize(("backend", "device"), placements("reference", "torch", "cpu", "faiss"))
def test_it_finds_every_nearest_row_even_if_many_are_equal(backend, device):
    if backend == "faiss":
        pytest.importorskip("faiss")
    rows = unit_rows(600)
    rows[:300] = rows[0].clone()
    cosines, indices = nearest_others(rows.to(device), 5, backend)
    assert_exact(rows, 5, cosines.cpu(), indices.cpu())


def test_torch_serves_a_call_that_the_back_end_cannot():
    rows = unit_rows(50)
    assert_exact(rows, 40, *nearest_others(rows, 40, "triton"))
