"""`knn_search` beside a full matrix, and `knn_vote`'s two back ends, on fp32 rows of width 256."""

import pytest
import torch
import torch.nn.functional as F

from audoformer_kernels import knn_search, knn_vote
from audoformer_kernels.knn import resolve_backend
from benchmarks.harness.memory import can_measure_memory, peak_mib

WIDTH = 256
NAMES = {"torch": "tiled torch", "faiss": "FAISS"}


def random_problem(queries, rows, classes, device):
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(queries + rows, WIDTH, generator=generator).to(device)
    labels = torch.randint(classes, (rows,), generator=generator).to(device)
    return features[:queries], features[queries:], labels, classes


def assert_same_votes(labels, queries, *bank):
    sample = slice(0, 500)
    # Rounding may swap two neighbours that are almost equally near.
    assert (labels[sample] != knn_vote(queries[sample], *bank, backend="reference")).float().mean() < 0.005


@pytest.mark.parametrize(("queries", "rows"), [(64, 4_400), (64, 55_000), (10_000, 10_000)])
def test_search_beside_a_full_matrix(compare, record, device, queries, rows):
    """As NRC and AaD search: the queries are in a bank of unit rows, and each drops its own, the nearest."""
    bank = F.normalize(random_problem(0, rows, 1, device)[1])
    own = torch.arange(queries, device=device)
    features = 3 * bank[own]

    def ours():
        return knn_search(features, bank, 5, exclude=own)

    def theirs():
        return [part[:, 1:] for part in (F.normalize(features) @ bank.T).topk(6)]

    torch.testing.assert_close(ours()[0], theirs()[0])
    assert (ours()[1] != theirs()[1]).float().mean() < 0.005
    case = f"`knn_search`, {queries:,} queries on {rows:,} rows"
    row = {"device": device, "table": "knn", "case": case, "baseline": "a full matrix and `topk`"}
    compare(ours, theirs, **row)
    if queries == rows and can_measure_memory(device):
        record(**row, ours=peak_mib(ours, device), theirs=peak_mib(theirs, device), unit="MiB")


@pytest.mark.parametrize(
    ("queries", "rows", "classes"), [(900, 3500, 65), (11000, 44000, 12)], ids=["Office-Home", "VisDA-C"]
)
def test_tiled_torch_and_faiss(compare, device, queries, rows, classes):
    try:
        resolve_backend(device, "faiss")
    except (ImportError, ValueError) as error:
        pytest.skip(str(error))
    problem = random_problem(queries, rows, classes, device)
    chosen = resolve_backend(device)
    (other,) = NAMES.keys() - {chosen}
    for backend in NAMES:
        assert_same_votes(knn_vote(*problem, backend=backend), *problem)
    compare(
        lambda: knn_vote(*problem, backend=chosen),
        lambda: knn_vote(*problem, backend=other),
        device=device,
        table="knn",
        case=f"`knn_vote`, {queries:,} queries on {rows:,} rows",
        baseline=NAMES[other],
        note=f"`auto` takes {NAMES[chosen]}",
    )


def test_memory_at_a_million_rows(record, device):
    if not can_measure_memory(device):
        pytest.skip("measuring the CPU's peak memory needs Linux")
    _, bank, labels, classes = random_problem(0, 1_000_000, 12, device)
    # Among random rows this wide, a row's own vote outweighs all the others.
    queries, expected = bank[::1000], labels[::1000]
    votes = []
    mebibytes = peak_mib(
        lambda: votes.append(knn_vote(queries, bank, labels, classes, backend="torch")), device
    )
    assert torch.equal(votes[0], expected)
    case = "`knn_vote`, 1,000 queries on 1,000,000 rows"
    record(
        device=device,
        table="knn",
        case=case,
        ours=mebibytes,
        unit="MiB",
        note="tiled torch, beyond the inputs",
    )
