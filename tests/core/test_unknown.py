"""Images of no known class are found, kept out of the fit, and recognised later."""

import pytest
import torch

from audoformer import Adapter
from audoformer.core.unknown import cautious
from tests.core.seen_by import accuracy, real, target


def open_set(seed=0):
    return target(classes=8, noise=1.0, error=0.5, seed=seed).only_classes(range(5))


def test_unknown_images_are_found_in_the_fit_and_among_new_images():
    task, new = open_set(), open_set(seed=1)
    adapter = Adapter(unknown=True).fit(task.embeddings, task.logits)
    assert accuracy(adapter.labels_, task.labels) > 0.95
    assert adapter.health_["evidence"]["unknown_share"] == pytest.approx(3 / 8, abs=0.03)
    assert adapter.health_["verdict"] == "unverified"
    assert accuracy(adapter.predict(new.embeddings, new.logits), new.labels) > 0.95


def test_without_the_flag_every_image_gets_a_class_and_the_user_a_warning():
    task = open_set()
    adapter = Adapter().fit(task.embeddings, task.logits)
    assert adapter.labels_.min() == adapter.predict(task.embeddings, task.logits).min() == 0
    assert any("--unknown" in warning for warning in adapter.warnings_)
    known = task.rows(task.labels >= 0)
    assert not any(
        "--unknown" in warning for warning in adapter.fit(known.embeddings, known.logits).warnings_
    )


def test_the_detector_agrees_with_the_labelling():
    task = open_set()
    adapter = Adapter(unknown=True).fit(task.embeddings, task.logits, **task.guide)
    assert accuracy(adapter.labels_, task.labels) > 0.95
    assert torch.equal(adapter.predict(task.embeddings, task.logits) < 0, adapter.labels_ < 0)


def test_none_of_the_classes_is_a_label_that_reaches_similar_images():
    # The last group looks like class 0 to the head, so only a label can tell that it is of no class.
    task, new = (target(classes=4, noise=1.0, error=0.3, seed=seed) for seed in (0, 1))
    for one in (task, new):
        one.logits[:, 0] += one.logits[:, 3]
    task, new = task.only_classes(range(3)), new.only_classes(range(3))
    labels = task.labels.where(task.labels >= 0, -2).where(torch.arange(160) < 20, -1)

    untaught = Adapter(unknown=True).fit(*task[:2], labels=labels.clamp(min=-1))
    taught = Adapter(unknown=True).fit(*task[:2], labels=labels)
    assert accuracy(untaught.labels_, task.labels) < 0.85
    assert (taught.labels_[labels == -2] == -1).all() and taught.health_["evidence"]["labels"] == 20
    assert accuracy(taught.labels_, task.labels) > 0.95
    assert accuracy(taught.predict(*new[:2]), new.labels) > 0.95
    assert taught.suggest(160).min() == 20


def test_such_labels_without_the_flag_give_a_warning():
    task = target(noise=1.0, error=0.5)
    adapter = Adapter().fit(*task[:2], labels=torch.tensor([-2] + [-1] * 199))
    assert adapter.labels_.min() == 0 and "--unknown" in adapter.warnings_[0]


def test_with_a_guide_it_finds_unknown_aerial_views():
    task = real("aerial-near-far").only_classes(range(5))
    labels = Adapter(unknown=True).fit(*task[:2], **task.guide).labels_
    is_known = task.labels >= 0
    assert accuracy(labels[is_known], task.labels[is_known]) > 0.5
    assert accuracy(labels[~is_known], task.labels[~is_known]) > 0.3


@pytest.mark.parametrize("name", ["photo-sketch", "webcam-amazon", "aerial-near-far"])
def test_a_real_target_with_no_unknown_images_loses_at_most_a_point(name):
    task = real(name)
    plain, wary = (Adapter(unknown=flag).fit(task.embeddings, task.logits).labels_ for flag in (False, True))
    assert accuracy(wary, task.labels) >= accuracy(plain, task.labels) - 0.01


@pytest.mark.parametrize(("odd", "rejected"), [(5, 1), (30, 30)])
def test_a_few_odd_images_must_stand_out_plainly(odd, rejected):
    logits = torch.tensor([4.0] + [0.5] * (odd - 1) + [-3.0] * (100 - odd))
    assert (cautious(logits) > 0).sum() == rejected
