"""A few true labels are kept, and reach the images that are like them."""

import numpy as np
import pytest
import torch

from audoformer import Adapter, InputError
from audoformer.core.judge import Forecast, Judge
from tests.core.seen_by import accuracy, real, seen_by, target


def fit(task, labelled):
    return Adapter().fit(task.embeddings, task.logits, labels=task.labels.where(labelled, -1))


def test_two_labels_a_class_mend_classes_that_the_model_has_exchanged():
    task = target(noise=1.0, error=0.5)
    task = task._replace(logits=task.logits[:, [1, 0, 2, 3, 4]])
    assert accuracy(fit(task, torch.arange(200) < 0).labels_, task.labels) < 0.65
    adapter = fit(task, torch.arange(200) < 10)
    assert accuracy(adapter.labels_, task.labels) > 0.95
    assert accuracy(adapter.predict(task.embeddings, task.logits), task.labels) > 0.95


def test_labels_of_one_class_do_not_swallow_the_others():
    task = target(noise=1.5, error=1.0)
    alone = accuracy(fit(task, torch.arange(200) < 0).labels_, task.labels)
    assert accuracy(fit(task, task.labels == 0).labels_, task.labels) >= alone - 0.01


@pytest.mark.parametrize("classes", [2, 3, 5])
@pytest.mark.parametrize("seed", range(3))
def test_labelling_every_changed_image_keeps_the_gain(classes, seed):
    task = target(classes=classes, each=20, seed=seed, noise=1.0, error=0.5)
    task = task._replace(logits=task.logits + 2.5 * (torch.arange(classes) == 0))
    without = Adapter().fit(*task[:2]).predict(*task[:2])
    assert accuracy(without, task.labels) > accuracy(task.logits, task.labels) + 0.05
    with_labels = fit(task, without != task.logits.argmax(dim=1)).predict(*task[:2])
    assert accuracy(with_labels, task.labels) >= accuracy(without, task.labels)


def test_labelled_mistakes_are_not_taken_for_an_exchange_of_classes():
    task = target(classes=2, each=150, noise=3.0, error=0.5)
    adapter = fit(task, task.logits.argmax(dim=1) != task.labels)
    assert accuracy(adapter.predict(*task[:2]), task.labels) >= accuracy(task.logits, task.labels)


def test_a_target_that_is_all_labelled_is_learnt():
    task = target(noise=2.0, error=3.0)
    adapter = fit(task, torch.ones(200, dtype=torch.bool))
    assert accuracy(adapter.predict(*task[:2]), task.labels) > 0.9


@pytest.mark.parametrize("doubter", ["the given labels", "the guide's own answers"])
def test_a_large_change_that_other_evidence_does_not_bear_out_is_unverified(doubter, monkeypatch):
    monkeypatch.setattr(Judge, "forecast", lambda *_: Forecast(risk=0.01, gain=20))
    task = target(noise=1.5, error=2.0)
    original = task.logits.argmax(dim=1)
    first_right = (original == task.labels) & (torch.arange(200) < 6)
    if doubter == "the given labels":
        doubting = {"labels": task.labels.where(first_right, -1)}
        backing = {"labels": task.labels.where(torch.arange(200) < 30, -1)}
    else:
        doubting, backing = task.guide | {"guide_logits": task.logits}, task.guide
    health = Adapter().fit(*task[:2], **doubting).health_
    assert health["verdict"] == "unverified" and doubter in health["reasons"][-1]
    assert Adapter().fit(*task[:2], **backing).health_["verdict"] == "no sign of harm"


def test_a_stated_share_of_0_is_not_reported_as_no_change(monkeypatch):
    monkeypatch.setattr(Judge, "forecast", lambda *_: Forecast(risk=0.2, gain=1))
    task = target()
    adapter = Adapter(class_shares=[0, 1, 1, 1, 1]).fit(*task[:2])
    assert 0 in task.logits.argmax(dim=1) and 0 not in adapter.predict(*task[:2])
    (reason,) = adapter.health_["reasons"]
    assert "no longer predicted" in reason and "Keep the original" not in adapter.health_["next_step"]


def test_a_given_label_is_kept_against_all_other_evidence():
    task = target(noise=1.0, error=0.3).only_classes([0, 1, 2])
    labels = torch.full((200,), -1).index_fill(0, torch.tensor([0, 4]), 2)  # a sure 0, and one of no class
    adapter = Adapter(unknown=True).fit(task.embeddings, task.logits, **task.guide, labels=labels)
    assert adapter.labels_[[0, 4]].tolist() == adapter.probabilities_[[0, 4]].argmax(dim=1).tolist() == [2, 2]


def test_thirty_labels_rescue_the_aerial_views():
    task = real("aerial-near-far")
    labelled = torch.randperm(490, generator=torch.Generator().manual_seed(0)) < 30
    assert accuracy(fit(task, labelled).labels_[~labelled], task.labels[~labelled]) > 0.6


def test_suggested_labels_help_where_neighbours_share_only_a_site():
    gains = []
    for seed in range(4):
        task = target(classes=8, each=50, seed=seed, noise=2.5, error=1.0)
        sites = torch.randint(40, (400,), generator=torch.Generator().manual_seed(seed))
        scenes, pull = seen_by(sites, 40, encoder=2, noise=0.3, error=0.0, seed=seed)
        outputs = torch.cat([task.embeddings, 4 * scenes], dim=1), task.logits + 0.3 * pull[:, :8]
        rest = torch.ones(400, dtype=torch.bool).index_fill(0, Adapter().fit(*outputs).suggest(30), False)
        adapted = Adapter().fit(*outputs, labels=task.labels.where(~rest, -1)).predict(*outputs)
        gains.append(
            accuracy(adapted[rest], task.labels[rest]) - accuracy(outputs[1][rest], task.labels[rest])
        )
    assert min(gains) >= 0 and np.mean(gains) > 0.02


def test_suggestions_reach_every_class_and_pass_over_what_is_labelled():
    task = target(noise=1.0, error=0.5)
    adapter = fit(task, torch.arange(200) < 0)
    assert sorted(task.labels[adapter.suggest(5)].tolist()) == [0, 1, 2, 3, 4]
    assert adapter.suggest(30)[:5].tolist() == adapter.suggest(5).tolist() and len(adapter.suggest(0)) == 0
    adapter = fit(task, task.labels < 3)
    assert sorted(task.labels[adapter.suggest(2)].tolist()) == [3, 4]
    assert sorted(adapter.suggest(1000).tolist()) == (task.labels >= 3).nonzero()[:, 0].tolist()


def test_suggestions_are_rows_of_the_last_batch_and_come_as_it_did():
    task, adapter = target(noise=1.0, error=0.5), Adapter()
    for rows in (slice(160), slice(160, None)):
        adapter.partial_fit(task.embeddings[rows].numpy(), task.logits[rows].numpy())
    assert isinstance(adapter.suggest(3), np.ndarray) and sorted(adapter.suggest(99)) == list(range(40))


def test_copies_are_suggested_last():
    task = target(noise=1.0, error=0.5).rows(torch.arange(600) % 50)
    suggested = Adapter().fit(task.embeddings, task.logits).suggest(600)
    assert len((suggested[:30] % 50).unique()) == 30 and sorted(suggested.tolist()) == list(range(600))


@pytest.mark.parametrize("count", [-1, 2.5, "3", True, None])
def test_suggest_takes_a_count_after_a_fit(count):
    with pytest.raises(InputError, match="not fitted"):
        Adapter().suggest(3)
    with pytest.raises(InputError, match="whole number"):
        fit(target(), torch.arange(200) < 0).suggest(count)
