"""`knn_search` and `knn_vote` beside a full matrix and FAISS, on rows of width 256."""

from contextlib import suppress
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from audoformer_kernels import knn_search, knn_vote
from audoformer_kernels.knn import resolve_backend
from benchmarks.harness.memory import can_measure_memory, peak_mib

WIDTH = 256

# These time `auto`, which must not quietly fall back to a slower back end.
pytestmark = pytest.mark.filterwarnings("error:.*not using the triton back end")


def random_problem(queries, rows, classes, device):
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(queries + rows, WIDTH, generator=generator).to(device)
    labels = torch.randint(classes, (rows,), generator=generator).to(device)
    return features[:queries], features[queries:], labels, classes


def assert_same_votes(labels, queries, *bank):
    sample = slice(0, 500)
    # Rounding may swap two neighbours that are almost equally near.
    assert (labels[sample] != knn_vote(queries[sample], *bank, backend="reference")).float().mean() < 0.005


@pytest.mark.parametrize(
    ("queries", "rows", "dtype", "goal"),
    [
        (64, 4_400, torch.float32, 1),
        (64, 55_000, torch.float32, 1),
        (64, 55_000, torch.bfloat16, 1),
        (10_000, 10_000, torch.float32, 2),
    ],
)
def test_search_beside_a_full_matrix(compare, record, device, queries, rows, dtype, goal):
    """As NRC and AaD search: the queries are in a bank of unit rows, and each drops its own, the nearest."""
    bank = F.normalize(random_problem(0, rows, 1, device)[1]).to(dtype)
    own = torch.arange(queries, device=device)
    features = 3 * bank[own]

    def ours():
        return knn_search(features, bank, 5, exclude=own)

    def theirs(features=features, bank=bank):
        return [part[:, 1:] for part in (F.normalize(features) @ bank.T).topk(6)]

    similarities, index = theirs(features.float(), F.normalize(bank.float()))  # in bf16 it keeps 2 digits
    torch.testing.assert_close(ours()[0], similarities)
    assert (ours()[1] != index).float().mean() < 0.005
    kind = "bf16 rows" if dtype == torch.bfloat16 else "rows"
    case = f"`knn_search`, {queries:,} queries on {rows:,} {kind}"
    row = {"device": device, "table": "knn", "case": case, "baseline": "a full matrix and `topk`"}
    compare(ours, theirs, goal=goal, **row)
    if queries == rows and can_measure_memory(device):
        record(**row, ours=peak_mib(ours, device), theirs=peak_mib(theirs, device), unit="MiB")


@pytest.mark.parametrize(
    ("queries", "rows", "classes"), [(900, 3500, 65), (11000, 44000, 12)], ids=["Office-Home", "VisDA-C"]
)
def test_vote_beside_a_full_matrix_and_faiss(compare, device, queries, rows, classes):
    features, bank, labels, _ = problem = random_problem(queries, rows, classes, device)

    def full_matrix():
        unit_bank = F.normalize(bank)
        nearest = [(part @ unit_bank.T).topk(5) for part in F.normalize(features).split(2048)]
        similarities, index = map(torch.cat, zip(*nearest, strict=True))
        weights = (similarities / 0.07).softmax(dim=1)
        return weights.new_zeros(queries, classes).scatter_add_(1, labels[index], weights).argmax(dim=1)

    ours = partial(knn_vote, *problem, backend="triton" if device.type == "cuda" else "cpu")
    peers = {"a full matrix and `topk`": full_matrix}
    with suppress(ImportError, ValueError):
        peers["FAISS"] = partial(knn_vote, *problem, backend=resolve_backend(device, "faiss"))
    for call in (ours, *peers.values()):
        assert_same_votes(call(), *problem)
    case = f"`knn_vote`, {queries:,} queries on {rows:,} rows"
    compare(ours, peers, device=device, table="knn", case=case, baseline="a full matrix and `topk`", goal=1)


def test_memory_at_a_million_rows(record, device):
    if not can_measure_memory(device):
        pytest.skip("measuring the CPU's peak memory needs Linux")
    _, bank, labels, classes = random_problem(0, 1_000_000, 12, device)
    # Among random rows this wide, a row's own vote outweighs all the others.
    queries, expected = bank[::1000], labels[::1000]
    votes = []
    backend = "triton" if device.type == "cuda" else "cpu"
    mebibytes = peak_mib(
        lambda: votes.append(knn_vote(queries, bank, labels, classes, backend=backend)), device
    )
    assert torch.equal(votes[0], expected)
    case = "`knn_vote`, 1,000 queries on 1,000,000 rows"
    record(
        device=device,
        table="knn",
        case=case,
        ours=mebibytes,
        unit="MiB",
        note="beyond the inputs",
    )
