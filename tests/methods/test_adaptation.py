from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from audoformer import Adapter
from audoformer.core.centroids import CentroidLabeller, assign_to_centroids
from audoformer.core.outputs import Outputs
from audoformer.methods.audoformer import AudoFormerMethod
from audoformer.model.head_update import through_head
from audoformer.settings import resolve
from audoformer_kernels import cmk_mmd
from tests.core.synthetic import CLASSES, EACH, shifted
from tests.support import at_angles, outputs_of, step_on, tiny_model


def papers_method(count, **chosen):
    settings = resolve({"preset": "paper", "centroid_momentum": 0.0} | chosen)
    return AudoFormerMethod(
        SimpleNamespace(classes=["a", "b"], adm=None), settings, torch.device("cpu"), count
    )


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
    method = papers_method(4)
    labels = torch.tensor([0, 0, 1, 1])
    easy = labels == torch.tensor(adm_says)
    assert method.refresh(0, lambda: outputs) == {"easy_share": easy.float().mean().item()}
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


@pytest.mark.parametrize("live", [True, False])
def test_steps_write_to_the_banks_and_live_banks_spare_the_pass(live):
    first = outputs_of(at_angles(0.0, 90), sure_of(0, 1), at_angles(0.0, 90), sure_of(0, 1))
    method, passes = papers_method(2, live_banks=live), []
    method.refresh(0, lambda: first)
    method.losses(step_on(first, [1, 0]))
    torch.testing.assert_close(method.banks.features, at_angles(90.0, 0))
    method.refresh(1, lambda: passes.append(1) or first)
    assert (method.labels.tolist(), passes) == (([1, 0], []) if live else ([0, 1], [1]))


def default_method(count, **chosen):
    model = SimpleNamespace(classes=list("abcdefgh"), adm=None)
    return AudoFormerMethod(model, resolve(chosen), torch.device("cpu"), count)


@pytest.mark.parametrize(("count", "anchored"), [(EACH, True), (CLASSES * EACH, False)])
def test_training_is_anchored_where_classes_are_missing(monkeypatch, count, anchored):
    for name in ("absorb", "reachable_logits"):
        monkeypatch.setattr(f"audoformer.methods.audoformer.{name}", lambda *_: None)
    monkeypatch.setattr("audoformer.methods.audoformer.through_head", lambda _, outputs: outputs)
    embeddings, head, _ = shifted()
    method = default_method(count)
    method.refresh(0, lambda: outputs_of(embeddings[:count], head(embeddings[:count])))
    at_rest = method.labelling["targets"].log().requires_grad_()
    loss = method.losses(step_on(outputs_of(embeddings[:count], at_rest)))["loss"]
    assert (torch.autograd.grad(loss, at_rest)[0].abs().sum() < 1e-3) == anchored


@pytest.mark.parametrize("chosen", [{}, {"refit": False}], ids=str)
def test_no_epochs_is_one_fit_of_the_adapter_and_no_refit_leaves_the_head(backbone, chosen):
    model = tiny_model(backbone).eval()
    embeddings = shifted()[0][: 3 * EACH, : model.backbone.embedding_width]
    before = through_head(model, Outputs(None, None, None, None, embeddings))
    method = AudoFormerMethod(model, resolve({"epochs": 0} | chosen), torch.device("cpu"), len(embeddings))
    after = method.finish(lambda: before)
    adapter = Adapter().fit(embeddings, before.logits)
    expected = before.logits.softmax(dim=1) if chosen else adapter.predict_proba(embeddings, before.logits)
    torch.testing.assert_close(through_head(model, before).logits.softmax(dim=1), expected, atol=2e-3, rtol=0)
    changed = method.conclude(before, after).health["after"]["changed_share"]
    assert changed == (0 if chosen else adapter.health_["after"]["changed_share"])
