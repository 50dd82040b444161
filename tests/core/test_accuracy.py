"""The estimate of accuracy, and the verdict on two models that share no embeddings."""

import pytest
import torch

from audoformer import Adapter
from audoformer.core import accuracy
from audoformer.core.adapter import fit_of
from audoformer.core.evidence import Evidence
from audoformer.core.verdict import Estimate, verdict_between


def clusters(noise, count=400, classes=5, seed=0):
    """Embeddings around one centre for each class, a calibrated head's logits, and the labels."""
    random = torch.Generator().manual_seed(seed)
    centres = torch.randn(classes, 32, generator=random)
    labels = torch.arange(count) % classes
    embeddings = centres[labels] + noise * torch.randn(count, 32, generator=random)
    return embeddings, (embeddings @ centres.T - centres.square().sum(dim=1) / 2) / noise**2, labels


def about(share, may_be_blind=False):
    return Estimate(share, share - 0.25, share + 0.15, may_be_blind)


def estimate_of(embeddings, logits, labels=None):
    given = torch.full((len(logits),), -1) if labels is None else labels
    adapter = Adapter().fit(embeddings, logits, labels=given)
    adapted = adapter.predict_proba(embeddings, logits).log()
    belief = accuracy.belief_on_later_images(fit_of(adapter), adapted)
    estimate = accuracy.estimate_accuracy(belief, accuracy.mean_confidence(logits), adapted)
    return accuracy.corrected_by_labels(
        estimate, belief, adapter, Evidence(embeddings, logits, given)
    ), adapted


def test_the_range_holds_the_accuracy_of_good_and_bad_models():
    estimates = []
    for noise in (1, 3, 6):
        embeddings, logits, labels = clusters(noise)
        estimate, adapted = estimate_of(embeddings, logits)
        truth = float((adapted.argmax(dim=1) == labels).float().mean())
        assert estimate.low <= truth <= estimate.high and not estimate.may_be_blind
        estimates.append(estimate.accuracy)
    assert estimates[0] > 0.95 > estimates[1] > 0.7 > estimates[2]


def test_overconfidence_does_not_make_a_bad_model_look_good():
    embeddings, logits, _ = clusters(6)
    sure, surer = (estimate_of(embeddings, scale * logits)[0].accuracy for scale in (30, 3000))
    assert sure == pytest.approx(surer, abs=0.01) and sure < 0.75


def test_one_class_for_all_images_may_be_blindness_unless_the_shares_say_so():
    logits = torch.tensor([9.0, 0, 0, 0, 0]).expand(200, -1)
    blind = accuracy.estimate_accuracy(0.99, 0.99, logits)
    assert blind.may_be_blind and blind.low == pytest.approx(0.2) and blind.accuracy < 0.6 < 0.95 < blind.high
    stated = accuracy.estimate_accuracy(0.99, 0.99, logits, torch.tensor([1.0, 0, 0, 0, 0]))
    assert not stated.may_be_blind and stated.accuracy > 0.95
    assert accuracy.estimate_accuracy(0.99, 0.99, logits, can_see=True).accuracy > 0.95


def test_a_model_that_overturns_a_good_one_is_bad_however_sure_it_is():
    good, sure = Estimate(0.95, 0.9, 0.99, False), Estimate(0.98, 0.94, 1.0, False)
    assert accuracy.bounded_by(good, 0.8, sure)[:3] == pytest.approx((0.25, 0.1, 0.3))
    assert accuracy.bounded_by(good, 0.05, sure) == sure
    assert accuracy.bounded_by(Estimate(0.4, 0.1, 0.9, True), 0.8, sure) == sure


def test_labels_show_what_tidy_clusters_hide():
    """Where the truth has nothing to do with the clusters, only labels can tell."""
    embeddings, logits, _ = clusters(1)
    truth = torch.randint(5, (400,), generator=torch.Generator().manual_seed(1))
    assert estimate_of(embeddings, logits)[0].accuracy > 0.9
    assert estimate_of(embeddings, logits, truth.where(torch.arange(400) < 90, -1))[0].accuracy < 0.4


@pytest.mark.parametrize(
    ("changed", "gain", "verdict"),
    [
        (70, 0.36, "no sign of harm"),
        (70, 0.1, "unverified"),
        (70, -0.2, "unverified"),
        (40, -0.25, "likely harm"),
        (1, -0.3, "no sign of harm"),
    ],
)
def test_the_doubt_grows_with_the_share_that_changes(changed, gain, verdict):
    old = torch.arange(100) % 5
    new = torch.cat([(old[:changed] + 1) % 5, old[changed:]])
    assert verdict_between(about(0.6), about(0.6 + gain), old, new).verdict == verdict


def test_leaving_one_class_is_no_collapse_and_falling_into_one_is():
    varied, one = torch.arange(100) % 5, torch.zeros(100, dtype=torch.long)
    assert verdict_between(about(0.4, True), about(0.8), one, varied).verdict == "no sign of harm"
    assert verdict_between(about(0.4), about(0.8, True), varied, one).verdict == "collapse"
