"""What the labelling gains and what it spares, on made-up targets and on real ones."""

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.utils._python_dispatch import TorchDispatchMode

from audoformer import Adapter
from audoformer.core import head
from audoformer.core.adapter import fit_of
from audoformer.core.features import one_hot, ridge_from_labelled
from audoformer.core.space import EmbeddingSpace, centroid_cosines, principal_axes
from tests.core.seen_by import accuracy, real, target

TASK = target(classes=8, noise=1.5, error=2.0)


def gain(seen, scored=None, **evidence):
    scored = scored or seen
    adapter = Adapter().fit(*seen[:2], **evidence)
    return 100 * (
        accuracy(adapter.predict(*scored[:2]), scored.labels) - accuracy(scored.logits, scored.labels)
    )


def space_of(embeddings):
    axes = principal_axes(embeddings)
    return EmbeddingSpace.of(axes.coordinates(embeddings), axes.variances, 8, "torch")


def test_a_biased_head_is_mended_for_later_images_too():
    assert gain(TASK, target(classes=8, noise=1.5, error=2.0, seed=1)) > 15


@pytest.mark.parametrize("present", [1, 2, 4])
@pytest.mark.parametrize("guided", [False, True])
def test_absent_classes_keep_what_they_knew(present, guided):
    seen = TASK.rows(TASK.labels < present)
    assert gain(seen, TASK, **seen.guide if guided else {}) >= -2


def evidence_for(task, kind):
    """The arguments to `fit`, and the rows whose labels are not among them."""
    given = torch.zeros(len(task.labels), dtype=torch.bool)
    if kind == "labels":
        given[:: len(given) // 30] = True
        return {"labels": task.labels.where(given, -1)}, task.rows(~given)
    return (task.guide if kind == "guide" else {}), task


@pytest.mark.parametrize(
    ("name", "kind", "least"),
    [
        ("photo-sketch", "none", 4),
        ("webcam-amazon", "none", 3),
        ("aerial-near-far", "labels", 30),
        ("aerial-near-far", "guide", 45),
    ],
)
def test_real_targets_gain(name, kind, least):
    task = real(name)
    evidence, scored = evidence_for(task, kind)
    assert gain(task, scored, **evidence) >= least


def test_a_zero_shot_model_gains_on_aerial_images_with_no_evidence():
    task = real("aerial-near-far")
    assert gain(task._replace(embeddings=task.guide_embeddings, logits=task.guide_logits)) >= 3


def test_a_model_that_knows_too_little_of_aerial_images_is_not_made_worse():
    assert gain(real("aerial-near-far")) >= 0


@pytest.mark.parametrize("kind", ["none", "guide", "labels"])
@pytest.mark.parametrize("name", ["photo-sketch", "webcam-amazon", "aerial-near-far"])
def test_confidence_on_real_targets_is_near_their_accuracy(name, kind):
    """Before adaptation, the confidence on webcam-amazon is 30 points too low."""
    task = real(name)
    evidence, scored = evidence_for(task, kind)
    probs = Adapter().fit(*task[:2], **evidence).predict_proba(*scored[:2])
    assert float(probs.amax(dim=1).mean()) == pytest.approx(accuracy(probs, scored.labels), abs=0.2)


def test_repeated_images_give_finite_axes_of_no_variance():
    repeated = TASK.embeddings[:3].repeat(40, 1)
    for rows in (repeated, repeated[:12]):  # more rows than columns, and fewer
        axes = principal_axes(rows)
        assert axes.directions.isfinite().all() and axes.variances.min() >= 0
        assert (axes.variances > 1e-3).sum() == 2
        torch.testing.assert_close(
            axes.coordinates(rows).var(dim=0, correction=0), axes.variances, atol=1e-3, rtol=0
        )


def test_units_and_the_order_of_the_classes_make_no_difference():
    order = torch.randperm(8, generator=torch.Generator().manual_seed(0))
    other = 100 * TASK.embeddings + 3, TASK.logits[:, order] / 50 + TASK.embeddings[:, :1] / 50
    expected = Adapter().fit(*TASK[:2]).predict_proba(*TASK[:2])[:, order]
    torch.testing.assert_close(Adapter().fit(*other).predict_proba(*other), expected, atol=2e-3, rtol=0)


def test_near_copies_count_once():
    few = target(classes=8, each=15, noise=1.5, error=2.0)
    frames = few.rows(torch.arange(120).repeat(12))
    jitter = 0.1 * torch.randn(frames.embeddings.shape, generator=torch.Generator().manual_seed(0))
    assert gain(frames._replace(embeddings=frames.embeddings + jitter), few) == pytest.approx(
        gain(few), abs=3
    )
    assert gain(few) > 10


def test_agreement_and_confidence_speak_of_later_images():
    later, figures = target(each=400, noise=4.5, seed=9), []
    for seen in (target(noise=4.5, seed=seed) for seed in range(4)):
        adapter = Adapter().fit(*seen[:2], **seen.guide)
        probs, on_fitted = (
            adapter.predict_proba(*later[:2]),
            accuracy(adapter.predict(*seen[:2]), seen.labels),
        )
        agreement, confidence = fit_of(adapter).holdout.agreement / 100, float(probs.amax(dim=1).mean())
        figures.append([on_fitted, accuracy(probs, later.labels), agreement, confidence])
    on_fitted, on_later, *estimates = torch.tensor(figures).mean(dim=0).tolist()
    assert on_fitted > on_later + 0.1
    assert estimates == pytest.approx([on_later] * 2, abs=0.05)


def test_a_large_target_is_labelled_from_a_sample(monkeypatch):
    large = target(classes=8, each=150, noise=1.5, error=2.0)
    whole = accuracy(Adapter().fit(*large[:2]).labels_, large.labels)
    monkeypatch.setattr("audoformer.core.sample._MOST_ROWS", 500)
    monkeypatch.setattr("audoformer.core.evidence._ROWS_AT_ONCE", 256)
    ordered = large.rows(large.labels.argsort())
    assert accuracy(Adapter().fit(*ordered[:2]).labels_, ordered.labels) > whole - 0.05


def test_memory_is_linear_in_the_classes():
    sizes, random = [], torch.Generator().manual_seed(0)

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    logits = torch.randn(48, 5000, generator=random)
    with Watch():
        Adapter().fit(
            logits[:, :32], logits, guide_logits=logits.flip(0), labels=torch.arange(48).clamp(max=9) - 1
        )
    assert max(sizes) <= 2 * 48 * 5000


def test_an_image_is_left_out_of_its_own_centroid():
    points, probs = space_of(TASK.embeddings).points, (3 * TASK.logits).softmax(dim=1)
    centroids = torch.nn.functional.normalize(probs[1:].T @ points[1:])
    torch.testing.assert_close(centroid_cosines(points, probs)[0], centroids @ points[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("count", [20, 200])
def test_a_labelled_image_is_left_out_of_its_own_regression(count):
    space, values = space_of(TASK.embeddings), one_hot(TASK.labels, 8)
    labels = TASK.labels.where(torch.arange(320) < count, -1)
    without = ridge_from_labelled(space, labels.index_fill(0, torch.tensor(0), -1), values)
    torch.testing.assert_close(ridge_from_labelled(space, labels, values)[0], without[0], atol=1e-4, rtol=0)


def test_the_heads_fit_is_scikit_learns_logistic_regression(monkeypatch):
    monkeypatch.setattr(head, "_ROWS_AT_ONCE", 100)
    space, zero, ridge = space_of(TASK.embeddings), torch.zeros(320, 8), torch.full((8,), 0.05)
    penalty = head.HeadPenalty(torch.tensor(1.0), ridge, 0 * ridge, 0 * ridge)
    ours = head.fit_head(
        space.coordinates,
        space.variances,
        zero,
        one_hot(TASK.labels, 8),
        penalty,
        head._DESCENT._replace(steps=400),
    )
    theirs = LogisticRegression(C=1 / (320 * 0.05), tol=1e-8, max_iter=1000).fit(
        space.coordinates.double(), TASK.labels
    )
    expected = torch.from_numpy(theirs.predict_proba(space.coordinates.double())).float()
    torch.testing.assert_close(
        ours.apply(space.coordinates, zero).softmax(dim=1), expected, atol=2e-3, rtol=0
    )


def test_a_class_with_no_stated_share_is_not_predicted_for_later_images():
    seen = TASK.rows(TASK.labels < 4)
    adapter = Adapter(class_shares=[1] * 4 + [0] * 4).fit(*seen[:2])
    assert set(adapter.predict(*TASK[:2]).tolist()) == {0, 1, 2, 3}
