"""Images that keep coming: `partial_fit`, and a chain of runs."""

import pickle

import pytest
import torch

from audoformer import Adapter, InputError
from audoformer.core import memory
from audoformer.core.adapter import fit_of
from audoformer.core.evidence import Evidence
from audoformer.core.head import HeadUpdate
from tests.core.seen_by import accuracy, target

TASK = target(each=120)


@pytest.fixture
def small_memory(monkeypatch):
    monkeypatch.setattr(memory, "_LEAST_ROWS", 300)


def test_batches_that_fit_in_memory_give_what_one_fit_gives():
    adapter, whole = Adapter(), Adapter().fit(TASK.embeddings, TASK.logits, **TASK.guide)
    for batch in map(TASK.rows, torch.arange(600).split(7)):
        adapter.partial_fit(batch.embeddings, batch.logits, **batch.guide)
    assert torch.equal(adapter.probabilities_, whole.probabilities_[-5:])


def test_a_sorted_stream_that_outgrows_the_memory_does_as_well_as_an_even_sample(small_memory):
    adapter, sizes, rows = Adapter(), [], (TASK.embeddings, TASK.logits)
    for batch in map(TASK.rows, TASK.labels.argsort().split(10)):
        sizes.append(len(pickle.dumps(adapter.partial_fit(batch.embeddings, batch.logits))))
    assert sizes[-1] < 1.01 * sizes[31]
    whole = accuracy(Adapter().fit(*TASK.rows(slice(300))[:2]).predict(*rows), TASK.labels)
    assert accuracy(adapter.predict(*rows), TASK.labels) >= whole - 0.02


def test_the_sample_is_even_and_keeps_every_true_label(small_memory):
    kept = None
    for number in range(3000):
        row = torch.full((1, 2), float(number))
        kept = memory.joined(kept, Evidence(row, row, torch.tensor([0 if number < 5 else -1])), 0).bounded()
    assert (kept.evidence.labels >= 0).sum() == 5
    assert (kept.evidence.logits[:, 0].histc(3, 0, 3000) - 100).abs().max() < 25


def test_a_batch_may_be_overwritten_once_it_is_handed_over():
    embeddings = TASK.embeddings.clone()
    adapter = Adapter().partial_fit(embeddings, TASK.logits)
    embeddings.zero_()
    assert torch.equal(adapter.labels_, Adapter().fit(TASK.embeddings, TASK.logits).labels_)


def test_a_batch_unlike_the_earlier_ones_is_refused_and_changes_nothing():
    adapter = Adapter().partial_fit(TASK.embeddings, TASK.logits)
    with pytest.raises(InputError, match="`guide_embeddings`: the earlier images had none"):
        adapter.partial_fit(TASK.embeddings[:9], TASK.logits[:9], **TASK.rows(slice(9)).guide)
    assert len(adapter.labels_) == 600


def unlabelled(embeddings):
    return Evidence(embeddings, embeddings[:, :2], torch.full((len(embeddings),), -1))


def test_an_update_spares_earlier_images_of_another_kind_and_labelled_ones():
    random = torch.Generator().manual_seed(0)
    now, alike, unlike, weight = torch.randn(4, 300, 24, generator=random)
    now[:, 12:] = alike[:, 12:] = unlike[:, :12] = 0
    head, zero = HeadUpdate(weight[:24, :2], torch.zeros(2)), torch.zeros(300, 2)

    def share_left(earlier, rows):
        spared = memory.limit_forgetting(head, unlabelled(now), earlier, torch.ones(2, dtype=torch.bool))
        return float(spared.apply(rows, zero).norm() / head.apply(rows, zero).norm())

    assert share_left(unlabelled(unlike), unlike) < 0.05 and share_left(unlabelled(unlike), now) > 0.95
    assert share_left(unlabelled(alike), now) > 0.85
    assert share_left(unlabelled(alike)._replace(labels=torch.zeros(300).long()), alike) < 0.6


def test_the_gain_that_is_held_back_is_near_the_true_one():
    fit = fit_of(Adapter().fit(*TASK[:2]))
    whole = fit.head.apply(*TASK[:2])
    true_gain = 100 * (accuracy(whole, TASK.labels) - accuracy(TASK.logits, TASK.labels))
    assert true_gain > 10 and fit.sample.gain_held_back(whole, whole) == 0
    assert fit.sample.gain_held_back(whole, TASK.logits) == pytest.approx(true_gain, rel=0.4)
