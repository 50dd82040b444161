"""`knn_vote` on the back end that `auto` takes, against the other one, on fp32 rows of width 256."""

import pytest
import torch

from audoformer_kernels import knn_vote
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


@pytest.mark.parametrize(
    ("name", "queries", "rows", "classes"), [("Office-Home", 900, 3500, 65), ("VisDA-C", 11000, 44000, 12)]
)
def test_tiled_torch_and_faiss(compare, device, name, queries, rows, classes):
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
        case=f"{name}: {queries:,} queries on {rows:,} rows",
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
    case = "1,000 queries on 1,000,000 rows"
    record(
        device=device,
        table="knn",
        case=case,
        ours=mebibytes,
        unit="MiB",
        note="tiled torch, beyond the inputs",
    )
