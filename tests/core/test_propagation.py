from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from audoformer.core import propagation
from audoformer.core.graph import Graph
from audoformer.core.outputs import Outputs
from audoformer.methods.audoformer import AudoFormerMethod
from audoformer.methods.shared.losses import information_maximisation
from audoformer.settings import Settings
from audoformer_kernels.knn import graph as knn_graph

CLASSES = 8


def clusters(counts, bias=0.0):
    """Clustered embeddings, and noisy logits that favour class 0 by `bias`."""
    random = torch.Generator().manual_seed(0)
    truth = torch.arange(CLASSES).repeat_interleave(torch.tensor(counts))
    embeddings = torch.randn(CLASSES, 24, generator=random)[truth] + 0.5 * torch.randn(
        len(truth), 24, generator=random
    )
    logits = 2.0 * F.one_hot(truth, CLASSES) + torch.randn(len(truth), CLASSES, generator=random)
    logits[:, 0] += bias
    return embeddings, logits, truth


def target(counts, bias=0.0):
    embeddings, logits, truth = clusters(counts, bias)
    return Graph(embeddings, CLASSES, 5, "torch"), logits, truth


def accuracy(scores, truth):
    return (scores.argmax(dim=1) == truth).float().mean()


def test_a_biased_model_on_even_classes_is_evened_out():
    graph, logits, truth = target([40] * CLASSES, bias=2.5)
    assert accuracy(logits, truth) < 0.5
    assert propagation.fits_uniform_prior(graph, logits)
    assert accuracy(propagation.clustered_probs(graph, logits, torch.ones(CLASSES) / CLASSES), truth) > 0.98


@pytest.mark.parametrize("counts", [[100, 100, 6, 6, 6, 6, 6, 6], [50] * 4 + [0] * 4], ids=["tail", "half"])
def test_a_skewed_target_is_noticed_and_still_gains(counts):
    graph, logits, truth = target(counts)
    assert not propagation.fits_uniform_prior(graph, logits)
    assert accuracy(propagation.cautious_probs(graph, logits), truth) > accuracy(logits, truth) + 0.15
    shares = torch.tensor(counts) / sum(counts)
    stated = propagation.clustered_probs(graph, logits, shares)
    assert accuracy(stated, truth) > 0.97
    assert not stated[:, shares == 0].any()


def test_only_a_sure_and_unbiased_model_is_in_domain():
    graph, noisy, truth = target([20] * CLASSES)
    sure = 6.0 * F.one_hot(truth, CLASSES) + 0.1 * noisy
    assert propagation.is_in_domain(graph, sure, truth)
    hesitant = F.one_hot(truth, CLASSES) * torch.linspace(0.01, 1, len(truth))[:, None]
    blind_to_two_classes = 6.0 * F.one_hot(truth.clamp(min=2), CLASSES)
    sure_and_wrong = 6.0 * F.one_hot(torch.arange(len(truth)) % CLASSES)
    for logits in (hesitant, blind_to_two_classes, sure_and_wrong):
        assert not propagation.is_in_domain(graph, logits, truth)


def test_a_model_at_home_keeps_a_prediction_that_the_neighbours_dispute():
    embeddings, _, truth = clusters([20] * CLASSES)
    known = truth.clone()
    known[0] = 1
    logits = 3.0 * F.one_hot(known, CLASSES)
    model = SimpleNamespace(classes=list("abcdefgh"), adm=None)
    method = AudoFormerMethod(model, Settings(refit=False), torch.device("cpu"), len(truth))
    method.refresh(0, lambda: Outputs(embeddings, logits, embeddings, logits, embeddings))
    assert propagation.cautious_probs(Graph(embeddings, CLASSES, 5, "torch"), logits)[0].argmax() == 0
    assert method.labels.tolist() == known.tolist()


@pytest.mark.parametrize("embeddings", [torch.ones(6, 4), torch.zeros(2, 4), torch.eye(4)], ids=str)
def test_degenerate_tokens_give_finite_probs(embeddings):
    graph, logits = Graph(embeddings, 3, 5, "torch"), 900 * torch.eye(3)[[0] * len(embeddings)]
    assert not propagation.fits_uniform_prior(graph, logits)
    for probs in (
        propagation.cautious_probs(graph, logits),
        propagation.clustered_probs(graph, logits, torch.ones(3) / 3),
    ):
        torch.testing.assert_close(probs.sum(dim=1), torch.ones(len(embeddings)))


def test_an_image_is_left_out_of_its_own_centroids():
    torch.manual_seed(0)
    points, probs = F.normalize(torch.randn(9, 5)), torch.rand(9, 3).softmax(dim=1)
    others = 1 - torch.eye(9)
    centroids = F.normalize(torch.einsum("ij,jc,jd->icd", others, probs, points), dim=2)
    expected = torch.einsum("id,icd->ic", points, centroids)
    torch.testing.assert_close(propagation.centroid_cosines(points, probs), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("backend", ["reference", "torch", "faiss"])
def test_the_nearest_others_are_exact_across_tiles(backend, monkeypatch):
    if backend == "faiss":
        pytest.importorskip("faiss")
    monkeypatch.setattr(knn_graph, "_ROWS_AT_ONCE", 48)
    rows = F.normalize(torch.randn(99, 7, generator=torch.Generator().manual_seed(0)))
    expected = (rows @ rows.T).fill_diagonal_(-2).topk(5)
    torch.testing.assert_close(knn_graph.nearest_others(rows, 5, backend), tuple(expected))


def test_the_diversity_term_is_the_divergence_from_the_shares():
    logits, shares = torch.tensor([[0.9, 0.1], [0.7, 0.3]]).log(), torch.tensor([0.6, 0.4])
    mean = torch.tensor([0.8, 0.2])
    entropy = -(logits.exp() * logits).sum(dim=1).mean()
    expected = entropy + (mean * (mean / shares).log()).sum() - torch.tensor(2.0).log()
    torch.testing.assert_close(information_maximisation(logits, shares), expected)
