import math

import pytest
import torch
import torch.nn.functional as F

from audoformer_kernels import cpp, knn_search
from audoformer_kernels.knn import tiling
from tests.kernels.placements import TRITON_DEVICE, placements, skip_if_beyond

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")  # of NaN


@pytest.fixture(
    params=[
        pytest.param(p.values, marks=p.marks, id="-".join(p.values))
        for p in placements("reference", "torch", "cpu", "triton", "faiss")
    ]
)
def search(request):
    backend, device = request.param
    if backend in ("faiss", "triton"):
        pytest.importorskip(backend)

    def run(queries, bank, k, exclude=None):
        skip_if_beyond(backend, queries, bank, k)
        queries, bank = (torch.as_tensor(rows).to(device) for rows in (queries, bank))
        exclude = None if exclude is None else torch.as_tensor(exclude).to(device)
        return tuple(part.cpu() for part in knn_search(queries, bank, k, exclude=exclude, backend=backend))

    return run


def random_rows(queries, rows, width):
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(queries + rows, width, generator=generator)
    return (features * torch.rand(len(features), 1, generator=generator).exp()).split([queries, rows])


def by_full_matrix(queries, bank, k, exclude=None):
    matrix = F.normalize(queries.double()) @ F.normalize(bank.double()).T
    if exclude is not None:
        matrix = matrix.masked_fill(torch.arange(len(bank)) == exclude[:, None], -math.inf)
    similarities, index = matrix.topk(k)
    return similarities.float(), index


@pytest.mark.parametrize(("rows", "width", "k"), [(300, 256, 5), (97, 3, 1), (211, 17, 100), (7, 257, 6)])
@pytest.mark.parametrize("tile", [70, 16384])
def test_matches_the_full_matrix(search, monkeypatch, rows, width, k, tile):
    monkeypatch.setattr(tiling, "_BANK_ROWS", tile)
    monkeypatch.setattr(tiling, "_VALUES_PER_QUERY_TILE", 100 * tile)
    queries, bank = random_rows(40, rows, width)
    expected = by_full_matrix(queries, bank, k)
    torch.testing.assert_close(search(queries, bank, k), expected)
    exclude = expected[1][:, 0].where(torch.arange(40) % 3 > 0, -1)
    torch.testing.assert_close(search(queries, bank, k, exclude), by_full_matrix(queries, bank, k, exclude))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_dtypes_strides_and_autocast(search, dtype):
    queries, bank = (rows.to(dtype)[:, ::2] for rows in random_rows(20, 200, 64))
    with torch.autocast("cpu"):
        similarities, index = search(queries, bank, 4)
    assert similarities.dtype == torch.promote_types(dtype, torch.float32)
    torch.testing.assert_close((similarities.float(), index), by_full_matrix(queries, bank, 4))


def test_a_copy_of_the_excluded_row_is_still_found_and_ties_go_to_the_earlier(search):
    bank = torch.tensor([[0.0, 1.0]] + [[2.0, 0.0]] * 5)
    assert search(bank[1:3], bank, 3, [1, 2])[1].tolist() == [[2, 3, 4], [1, 3, 4]]


@pytest.mark.parametrize("times", [1, 3])
def test_rows_that_are_not_finite_are_never_matched(search, times):
    bank = [[math.nan, 0.0], [-1.0, 0.0], [math.inf, 0.0], [0.0, 0.0]]
    similarities, index = search([[1.0, 0.0], [math.inf, 0.0]] * times, bank, 3)
    assert index.tolist() == [[3, 1, -1], [-1, -1, -1]] * times
    assert torch.equal(similarities.isnan(), index < 0) and similarities[0, :2].tolist() == [0, -1]


def test_no_queries(search):
    assert [part.shape for part in search(*random_rows(0, 9, 4), 2)] == [(0, 2)] * 2


def test_derivatives_are_those_of_the_full_matrix():
    rows = random_rows(6, 30, 8)
    tangents = tuple(part.flip(0) for part in rows)
    ours, theirs = (
        (
            torch.func.jvp(function, rows, tangents)[1],
            torch.autograd.functional.vjp(function, rows, torch.arange(18.0).view(6, 3))[1],
        )
        for function in (lambda *pair: knn_search(*pair, 3)[0], lambda *pair: by_full_matrix(*pair, 3)[0])
    )
    torch.testing.assert_close(ours, theirs)


def test_it_compiles_to_one_graph():
    (queries, bank), exclude = random_rows(6, 30, 8), torch.arange(6)
    compiled = torch.compile(knn_search, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        compiled(queries, bank, 3, exclude=exclude), by_full_matrix(queries, bank, 3, exclude)
    )
    torch.library.opcheck(torch.ops.audoformer.knn_search, (queries, bank, 3, exclude, "auto"))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"bank": torch.ones(9, 5)}, ValueError, r"\(2, 4\) and \(9, 5\)"),
        ({"k": 0}, ValueError, "from 1 to 9"),
        ({"k": 9, "exclude": torch.arange(2)}, ValueError, "from 1 to 8"),
        ({"exclude": torch.arange(3)}, ValueError, r"2 queries.*\(3,\)"),
        ({"exclude": torch.tensor([0, 9])}, ValueError, "0 to 9, but bank has 9 rows"),
        ({"exclude": torch.zeros(2)}, TypeError, "exclude must be integers"),
        ({"exclude": torch.tensor([True, False])}, TypeError, "not a mask"),
        ({"exclude": [0, 1]}, TypeError, "Tensor, Tensor, list"),
        ({"backend": "annoy"}, ValueError, "unknown kNN back end 'annoy'"),
    ],
)
def test_wrong_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        knn_search(**{"queries": torch.ones(2, 4), "bank": torch.ones(9, 4), "k": 3} | change)


@pytest.mark.parametrize("name", cpp.INSTRUCTION_SETS)
@pytest.mark.parametrize(("queries", "width"), [(3, 70), (47, 131), (600, 9)])
def test_the_cpp_search_on_each_instruction_set_and_any_threads(monkeypatch, name, queries, width):
    if name not in cpp.supported_instruction_sets():
        pytest.skip(f"this processor lacks {name}")
    monkeypatch.setattr(cpp, "instruction_set", lambda: name)
    x, bank = random_rows(queries, 1001, width)
    found = []
    for threads in (1, 2, 5):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        found.append(knn_search(x, bank, 7, backend="cpu"))
    torch.testing.assert_close(found[0][0], by_full_matrix(x, bank, 7)[0])
    torch.testing.assert_close(found[1:], [found[0]] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_cpp_search_reads_every_half_precision_number(dtype):
    numbers = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    bank, query = torch.stack([numbers, numbers.roll(77)], dim=1), torch.tensor([[1.0, 2.0]])
    ours, widened = (knn_search(query, rows, len(bank), backend="cpu") for rows in (bank, bank.float()))
    torch.testing.assert_close(ours, widened, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize(("queries", "width"), [(3, 70), (47, 2), (70, 258), (300, 9)])
def test_the_cpp_search_of_bf16_rows_is_as_accurate_as_in_fp32(queries, width, offset):
    x, bank = random_rows(queries, 101, width)
    x[0] *= 2.0**-100
    bank[::7] *= 2.0**100
    bank[1::7] *= 2.0**-100
    bank[2] = 0
    # An offset of one value leaves the bank unaligned.
    storage = torch.empty(offset + bank.numel(), dtype=torch.bfloat16)
    x, bank = x.bfloat16(), storage[offset:].view_as(bank).copy_(bank)
    x[1, 0] = bank[3, 1] = torch.inf
    similarities, index = knn_search(x, bank, 101, backend="cpu")
    exact = knn_search(x.double(), bank.double(), 101)[0]
    torch.testing.assert_close(similarities, exact.float(), equal_nan=True)
    assert (index[1] == -1).all() and (index != 3).all()
    cosines = F.normalize(x.double(), eps=1e-300) @ F.normalize(bank.double(), eps=1e-300).T
    torch.testing.assert_close(similarities[2:, :-1], cosines[2:].gather(1, index[2:, :-1]).float())


@pytest.mark.parametrize("device", [TRITON_DEVICE])
def test_tritons_tile_for_many_queries_with_ties_across_tiles(device):
    pytest.importorskip("triton")
    queries, bank = random_rows(130, 100, 24)
    bank = torch.eye(24)[bank.argmax(dim=1)].repeat(2, 1)  # whose equal rows have exactly equal products
    given = queries.to(device), bank.to(device), 9
    torch.testing.assert_close(knn_search(*given, backend="triton"), knn_search(*given, backend="reference"))


@pytest.mark.gpu
def test_auto_takes_torch_for_more_neighbours_than_triton_keeps():
    pytest.importorskip("triton")
    queries, bank = random_rows(3, 50, 8)
    assert torch.equal(
        knn_search(queries.cuda(), bank.cuda(), 33)[1].cpu(), by_full_matrix(queries, bank, 33)[1]
    )
    with pytest.raises(ValueError, match="at most 32 neighbours"):
        knn_search(queries.cuda(), bank.cuda(), 33, backend="triton")
