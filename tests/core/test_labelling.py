from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from audoformer import Adapter
from audoformer.core import calibration
from audoformer.core.copies import graph_of_originals
from audoformer.core.evidence import Evidence
from audoformer.core.graph import Graph, on_principal_axes
from audoformer.core.labelling import Labeller
from audoformer.core.propagation import clustered_probs
from tests.core.synthetic import CLASSES, EACH, accuracy, shifted

STORED = Path(__file__).parents[3] / "shared/data/embeddings"


def labeller(shares="auto", **options):
    return Labeller(shares, 5, "torch", **options)


def stored(name):
    if not (file := STORED / f"{name}.safetensors").exists():
        pytest.skip("the stored embeddings are not here")
    content = load_file(file)
    return content["embeddings"].float(), content["logits"].float(), content["labels"]


def jittered(rows, times, noise=0.2):
    rows = rows.repeat(times, 1)
    return rows + noise * torch.randn(rows.shape, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("kind", ["one class", "two classes", "three images", "one image", "film"])
def test_classes_without_images_keep_what_they_knew_however_often_it_labels(kind):
    embeddings, head, truth = shifted()
    seen = {
        "one class": embeddings[:EACH],
        "two classes": embeddings[: 2 * EACH],
        "three images": embeddings[:3],
        "one image": embeddings[:1],
        "film": jittered(embeddings[:1], 60),
    }[kind]
    label, logits, everywhere = labeller(), head(seen), head(embeddings)
    for last in (False, False, True):
        update = label(Evidence(seen, logits), calibrated=last).head
        logits, everywhere = update.apply(seen, logits), update.apply(embeddings, everywhere)
    assert accuracy(everywhere, truth) > accuracy(head(embeddings), truth) - 2


def test_a_partial_target_still_gains_on_its_own_images():
    embeddings, head, truth = shifted()
    seen, truth = embeddings[: 4 * EACH], truth[: 4 * EACH]
    labelling = labeller()(Evidence(seen, head(seen)))
    assert labelling.freedom < 0.05
    old, labelled = accuracy(head(seen), truth), accuracy(labelling.probs, truth)
    assert labelled > old + 5
    assert accuracy(labelling.head.apply(seen, head(seen)), truth) > (old + labelled) / 2


def test_classes_that_are_stated_to_be_absent_hold_nothing_back():
    embeddings, head, _ = shifted()
    seen, shares = embeddings[: 2 * EACH], torch.tensor([0.5, 0.5] + [0] * (CLASSES - 2))
    update = labeller(shares)(Evidence(seen, head(seen))).head
    assert head(seen).argmax(dim=1).max() > 1 == update.apply(seen, head(seen)).argmax(dim=1).max()


def test_near_copies_are_one_node_and_change_nothing():
    embeddings, head, truth = shifted(noise=2.0)
    frames = jittered(embeddings, 8)
    _, copies = graph_of_originals([frames], CLASSES, 5, "torch")
    assert copies.groups.tolist() == list(range(len(truth))) * 8
    once, often = (
        accuracy(labeller()(Evidence(e, head(e))).probs[: len(truth)], truth) for e in (embeddings, frames)
    )
    assert once > accuracy(head(embeddings), truth) + 15 and often == pytest.approx(once, abs=3)


@pytest.mark.parametrize("kind", ["tight classes", "few dimensions"])
def test_close_images_are_not_always_copies(kind):
    embeddings = shifted(noise=0.05)[0] if kind == "tight classes" else shifted()[0][:, :3]
    assert graph_of_originals([embeddings], CLASSES, 5, "torch")[1].sizes.max() == 1


def test_fewer_rows_than_columns_give_the_same_cosines():
    embeddings = shifted()[0][::8]
    # Three times the rows have the same covariance, and are more than the columns.
    for few, many in zip(
        on_principal_axes(embeddings), on_principal_axes(embeddings.repeat(3, 1)), strict=True
    ):
        torch.testing.assert_close(few @ few.T, (many @ many.T)[: len(few), : len(few)], atol=1e-3, rtol=0)


def test_true_labels_are_clamped_and_rows_without_weight_take_no_part():
    embeddings, head, truth = shifted()
    given = torch.full_like(truth, -1).index_fill(0, torch.tensor([0]), 5)
    weights = (torch.arange(len(truth)) % 10 < 9).float()
    first, second = (
        labeller()(Evidence(rows, head(rows), labels=given), weights=weights)
        for rows in (embeddings, embeddings.where(weights[:, None] > 0, 9.0))
    )
    assert first.labels[0] == 5 and first.probs[0, 5] == 1
    torch.testing.assert_close(first.head.weight, second.head.weight)


def test_the_plain_labelling_is_the_clustering_alone():
    embeddings, head, _ = shifted(noise=2.0)
    graph, prior = Graph(embeddings, CLASSES, 5, "torch"), torch.ones(CLASSES) / CLASSES
    labelling = labeller("equal", plain=True)(Evidence(embeddings, head(embeddings)))
    assert labelling.freedom == 1
    torch.testing.assert_close(labelling.probs, clustered_probs(graph, head(embeddings), prior))


def test_calibration_is_a_scale_that_meets_the_expected_accuracy():
    embeddings, head, _ = shifted(noise=2.0)
    evidence, label = Evidence(embeddings, head(embeddings)), labeller()
    raw, calibrated = labeller()(evidence).head, label(evidence, calibrated=True).head
    assert raw.scale == 1 and torch.equal(raw.weight, calibrated.weight)
    confidence = calibrated.apply(*evidence[:2]).softmax(dim=1).amax(dim=1).mean()
    assert confidence.item() == pytest.approx(label.state["expected_accuracy"].item(), abs=0.005)
    assert calibration.scale_for(torch.tensor([[0.0, 2.0]]), 0.731) == pytest.approx(0.5, abs=0.005)


@pytest.mark.parametrize(
    ("name", "least"), [("photo-sketch", 51), ("webcam-amazon", 79), ("aerial-near-far", 37)]
)
def test_real_targets_gain_or_hold(name, least):
    embeddings, logits, truth = stored(name)
    probs = Adapter().fit(embeddings, logits).predict_proba(embeddings, logits)
    assert accuracy(probs, truth) > least


_OVERCONFIDENT = pytest.mark.xfail(strict=True, reason="a known weakness: 61% confident, and 39% right")


@pytest.mark.parametrize(
    "name", ["photo-sketch", "webcam-amazon", pytest.param("aerial-near-far", marks=_OVERCONFIDENT)]
)
def test_confidence_on_real_targets_is_near_their_accuracy(name):
    embeddings, logits, truth = stored(name)
    probs = Adapter().fit(embeddings, logits).predict_proba(embeddings, logits)
    assert 100 * probs.amax(dim=1).mean().item() == pytest.approx(accuracy(probs, truth), abs=20)


def test_it_runs_on_the_card_with_copies_and_labels(card):
    embeddings, head, truth = shifted(noise=2.0)
    frames, given = jittered(embeddings[::2], 5), truth[::2].repeat(5)
    given[40:] = -1
    here = Adapter().fit(frames, head(frames), labels=given)
    there = Adapter().fit(frames.to(card), head(frames).to(card), labels=given.to(card))
    assert there.probabilities_.device == card and there.health_["verdict"] == here.health_["verdict"]
    torch.testing.assert_close(there.probabilities_.cpu(), here.probabilities_, atol=1e-2, rtol=0)
