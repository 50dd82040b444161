from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from audoformer.core.centroids import CentroidLabeller, assign_to_centroids
from audoformer.training.methods.audoformer import AudoFormerMethod
from audoformer.training.methods.banks import as_bank_rows
from audoformer_kernels import cmk_mmd
from tests.support import at_angles, outputs_of, started, step_on


def papers_method():
    method = started(AudoFormerMethod(), SimpleNamespace(classes="ab"), preset="paper", centroid_momentum=0.0)
    method.class_prior = torch.full((2,), 0.5)
    return method


def sure_of(*labels):
    return 20.0 * F.one_hot(torch.tensor(labels), 2)


def by_the_formula(features, logits, previous, momentum):
    def nearest(centroids):
        return (features @ (centroids / np.linalg.norm(centroids, axis=1, keepdims=True)).T).argmax(1)

    weighted = np.stack([np.average(features, axis=0, weights=np.exp(column)) for column in logits.T])
    if previous is not None:
        weighted = momentum * previous + (1 - momentum) * weighted
    first = nearest(weighted)
    means = np.stack([features[first == k].mean(0) if k in first else row for k, row in enumerate(weighted)])
    return nearest(means), means


@pytest.mark.parametrize("momentum", [0.0, 0.99])
def test_centroids_follow_equation_5(momentum):
    torch.manual_seed(0)
    centroids = previous = None
    for _ in range(3):
        features, logits = F.normalize(torch.randn(40, 6)).double(), torch.randn(40, 5).double()
        expected, previous = by_the_formula(features.numpy(), logits.numpy(), previous, momentum)
        labels, centroids = assign_to_centroids(features, logits, centroids, momentum)
        assert labels.tolist() == expected.tolist()
        np.testing.assert_allclose(centroids, previous)


def test_an_empty_class_keeps_its_weighted_centroid_even_with_huge_logits():
    logits = torch.tensor([[900.0, 0, -900], [0, 900, -900]])
    labels, centroids = assign_to_centroids(at_angles(0.0, 90.0), logits)
    assert labels.tolist() == [0, 1]
    torch.testing.assert_close(centroids[2], torch.tensor([0.5, 0.5]))


def test_a_hard_image_takes_the_vote_of_its_easy_neighbours():
    # The last image is nearer to class 0's centroid, but the nearest easy image is of class 1.
    main, auxiliary = at_angles(0.0, 10, 60, 110, 120, 45), at_angles(0.0, 0, 90, 90, 90, 90)
    banks = outputs_of(main, sure_of(0, 0, 1, 1, 1, 0), auxiliary, sure_of(0, 0, 1, 1, 1, 1))
    pseudo = CentroidLabeller(0.0, 5, 0.07, "auto")(banks)
    assert pseudo.easy.tolist() == [True] * 5 + [False]
    assert pseudo.labels.tolist() == [0, 0, 1, 1, 1, 1]


@pytest.mark.parametrize(
    "adm_says", [(0, 0, 1, 1), (1, 1, 0, 0), (0, 1, 1, 0)], ids=["easy", "hard", "mixed"]
)
def test_the_loss_is_equation_11_whatever_the_split(adm_says):
    features = at_angles(0.0, 20, 70, 90).requires_grad_()
    outputs = outputs_of(
        3 * features, sure_of(0, 0, 1, 1) / 10, F.normalize(sure_of(*adm_says)), sure_of(*adm_says)
    )
    method = papers_method()
    labels = torch.tensor([0, 0, 1, 1])
    easy = labels == torch.tensor(adm_says)
    assert method.refresh(0, as_bank_rows(outputs)) == {"easy_share": easy.float().mean().item()}
    assert method.labels.tolist() == labels.tolist()

    terms = method.losses(step_on(outputs))
    aligned = cmk_mmd(
        features[~easy], labels[~easy], features[easy].detach(), labels[easy], backend="reference"
    )
    torch.testing.assert_close(terms["cmk"], aligned)
    torch.testing.assert_close(terms["loss"], terms["im"] + 0.3 * terms["cst"] + 0.1 * aligned)
    (gradient,) = torch.autograd.grad(terms["loss"], features)
    assert gradient.isfinite().all()
    assert gradient.any(dim=1).tolist() == (~easy & easy.any()).tolist()
