"""The default's self-training, for models that have no statistics to renew."""

from types import SimpleNamespace

import pytest
import torch

import audoformer
from audoformer.core import candidates
from audoformer.jobs import repair
from tests.support import QUICK, logged, weights, write_images


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("many"), (36, 36, 36), seed=1, haze=0.6)


@pytest.fixture
def never_good_enough(monkeypatch):
    """The tiny model's head gets these images right, which would rule self-training out."""
    monkeypatch.setattr(candidates, "_GOOD_ENOUGH_ACCURACY", 1.1)


def changed(run, model):
    old, new = weights(model), weights(run)
    return {key for key in old if key.startswith("backbone.") and not torch.equal(old[key], new[key])}


def test_a_model_that_the_head_mends_is_not_trained(tmp_path, source_model, many):
    assert audoformer.adapt(source_model, many, tmp_path, **QUICK).kept == "head"
    assert not changed(tmp_path, source_model)


@pytest.mark.usefixtures("never_good_enough")
def test_only_normalisation_layers_train_and_a_run_repeats(tmp_path, source_model, many):
    summary = audoformer.adapt(source_model, many, tmp_path / "one", **QUICK)
    assert summary.kept == "fine-tuned" and summary.accuracy_after >= summary.accuracy_before
    names = changed(tmp_path / "one", source_model)
    assert names and all("norm" in name for name in names)
    shares = [line["confident_share"] for line in logged(tmp_path / "one", "refresh")]
    assert shares == pytest.approx([0.7] * 4, abs=0.03)
    audoformer.adapt(source_model, many, tmp_path / "two", **QUICK)
    torch.testing.assert_close(weights(tmp_path / "one"), weights(tmp_path / "two"), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.usefixtures("never_good_enough")
def test_a_card_self_trains(tmp_path, source_model, many):
    assert audoformer.adapt(source_model, many, tmp_path, **QUICK | {"device": "cuda"}).kept == "fine-tuned"


@pytest.mark.usefixtures("never_good_enough")
def test_epochs_0_and_a_small_budget_rule_it_out(tmp_path, source_model, many, monkeypatch):
    audoformer.adapt(source_model, many, tmp_path / "head", epochs=0, **QUICK)
    monkeypatch.setattr(repair, "_FLOPS_ON_A_CPU", 1e6)
    summary = audoformer.adapt(source_model, many, tmp_path / "small", **QUICK)
    assert "--epochs" in summary.health["untried"][0]
    assert not changed(tmp_path / "head", source_model) and not changed(tmp_path / "small", source_model)


def fit_with(probs, labels=None):
    rows = torch.arange(len(probs))
    inputs = SimpleNamespace(prior=torch.ones(probs.shape[1]))
    sample = SimpleNamespace(labelling=SimpleNamespace(probs=probs), rows=rows, nodes=rows, inputs=inputs)
    return SimpleNamespace(sample=sample, labels=labels, holdout=SimpleNamespace(expected_accuracy=0.5))


@pytest.mark.parametrize(("present", "pays"), [(1, False), (3, False), (6, True)])
def test_labels_of_half_the_classes_are_not_trained_on(present, pays):
    assert candidates.self_training_may_pay(fit_with(torch.eye(6)[torch.arange(60) % present])) == pays


def test_each_class_gives_its_surest_images_and_true_labels_win():
    first = torch.tensor([0.99, 0.98, 0.97, 0.96, 0.4, 0.3, 0.2, 0.1])
    fit = fit_with(torch.stack([first, 1 - first], dim=1), torch.tensor([0, 0, 0, 0, 1, 1, -1, 1]))
    given = torch.tensor([1, -2, -1, -1, -1, -1, -1, -1])  # -2 is "none of the classes"
    assert candidates.confident_labels(fit, given).tolist() == [1, -1, 0, -1, -1, 1, -1, 1]
