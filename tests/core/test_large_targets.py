"""What saves a large target time and memory, made to act on a small one and set beside the plain way."""

import pytest
import torch

from audoformer import Adapter
from audoformer.core import copies, health, likeliest, tiles
from audoformer.core.evidence import Evidence
from audoformer.core.labelling import Labeller
from audoformer.core.outputs import Outputs
from audoformer_kernels.knn import graph
from benchmarks.large_targets import large_target
from tests.core.synthetic import shifted


def right(labels, truth):
    return 100 * float((labels.cpu() == truth).float().mean())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_shortcuts_cost_under_half_a_point(monkeypatch, device):
    embeddings, logits, truth = large_target(2800, classes=70, width=128)
    exact = Adapter(knn="torch").fit(embeddings, logits)
    monkeypatch.setattr(tiles, "_LARGE", 1000)
    monkeypatch.setattr(graph, "_EXACT_ROWS", 0)
    quick = Adapter(knn="torch").fit(embeddings.to(device), logits.to(device))
    assert right(exact.labels_, truth) > right(logits.argmax(dim=1), truth) + 5
    assert right(quick.labels_, truth) >= right(exact.labels_, truth) - 0.5
    assert quick.health_["evidence"]["neighbour_recall"] >= 0.93
    assert "neighbour_recall" not in exact.health_["evidence"]


def test_tiles_change_only_the_rounding(monkeypatch):
    embeddings, head, _ = shifted()
    whole = Adapter().fit(embeddings, head(embeddings))
    monkeypatch.setattr(tiles, "_CPU_ROWS", 37)
    tiled = Adapter().fit(embeddings, head(embeddings))
    assert torch.equal(tiled.labels_, whole.labels_)
    torch.testing.assert_close(tiled.probabilities_, whole.probabilities_, atol=1e-3, rtol=0)


def test_the_likeliest_classes_are_kept_and_the_others_share_the_rest(monkeypatch):
    monkeypatch.setattr(tiles, "_LARGE", 10)
    probs, state = (4 * torch.randn(50, 300, generator=torch.Generator().manual_seed(0))).softmax(dim=1), {}
    probs[7] = 0
    likeliest.store(state, "probs", probs)
    loaded = likeliest.load(state, "probs", 300)
    assert sum(part.nbytes for part in state.values()) < probs.nbytes / 4
    assert torch.equal(loaded.topk(32).values, probs.topk(32).values)
    assert torch.equal(loaded.argmax(dim=1), probs.argmax(dim=1))
    torch.testing.assert_close(loaded.sum(dim=1), probs.sum(dim=1))


def test_the_graph_is_built_again_only_when_an_embedding_changes(monkeypatch):
    built, build = [], copies.graph_of_originals
    monkeypatch.setattr(copies, "graph_of_originals", lambda *given: built.append(1) or build(*given))
    embeddings, head, _ = shifted()
    labeller = Labeller("auto", 5, "torch")
    for _ in range(2):
        labeller(Evidence(embeddings.clone(), head(embeddings)))
    assert len(built) == 1
    embeddings[100, 3] += 0.01
    labeller(Evidence(embeddings, head(embeddings)))
    assert len(built) == 2


@pytest.mark.gpu
def test_the_health_figures_are_computed_on_the_card(monkeypatch):
    embeddings, head, _ = shifted()
    on_host = Outputs(embeddings, head(embeddings), None, None, embeddings)
    expected, on_card = health.measure(on_host, on_host), on_host.map(lambda part: part.cuda())
    seen, k_means = [], health.k_means
    monkeypatch.setattr(
        health, "k_means", lambda rows, *given: seen.append(rows.is_cuda) or k_means(rows, *given)
    )
    figures = health.measure(on_card, on_card)
    assert seen == [True]
    for name in ("class_ami", "nuclear_norm", "effective_classes"):
        assert figures[name] == pytest.approx(expected[name], abs=0.01)


@pytest.mark.parametrize("width", [24, 128])
def test_many_images_of_one_class_are_not_cut_into_equal_shares(width):
    random = torch.Generator().manual_seed(3)
    centres = torch.randn(10, width, generator=random) * (24 / width) ** 0.5
    embeddings = centres[0] + torch.randn(3000, width, generator=random)
    logits = embeddings @ centres.T / 4
    adapter = Adapter().fit(embeddings, logits)
    assert adapter.health_["assumed_shares"] == "estimated"
    assert right(adapter.labels_, 0) >= right(logits.argmax(dim=1), 0) > 50
