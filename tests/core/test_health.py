import json

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import adjusted_mutual_info_score

import audoformer
from audoformer.core import health
from tests.support import QUICK, logged, outputs_of, write_images

TRUTH = torch.arange(6).repeat(20)
TOKENS = 4 * F.one_hot(TRUTH) + torch.randn(120, 6, generator=torch.Generator().manual_seed(0)) / 4


def predicting(labels):
    return outputs_of(TOKENS, 30.0 * F.one_hot(labels, 6))


def test_the_scores_at_their_two_ends():
    right, collapsed = predicting(TRUTH), predicting(TRUTH * 0)
    assert health.measure(collapsed, right) == {
        "changed_share": pytest.approx(5 / 6),
        "effective_classes": pytest.approx(6),
        "agreement": 1,
        "class_ami": pytest.approx(1),
        "nuclear_norm": pytest.approx(1),
        "class_shares": [0.166667] * 6,
    }
    assert health.nuclear_norm(collapsed.logits) == pytest.approx(6**-0.5)


@pytest.mark.parametrize("kept", [0.0, 0.5, 1.0])
def test_the_adjusted_mutual_information_is_scikit_learns(kept):
    random = torch.Generator().manual_seed(0)
    first, other = torch.randint(12, (2, 400), generator=random)
    second = first.where(torch.rand(400, generator=random) < kept, other)
    expected = adjusted_mutual_info_score(first, second)
    assert health.adjusted_mutual_information(first, second) == pytest.approx(expected, abs=0.01)


def test_predictions_that_cut_across_the_clusters_have_a_low_class_ami():
    at_random = predicting(torch.randint(6, (120,), generator=torch.Generator().manual_seed(0)))
    assert health.measure(at_random, at_random)["class_ami"] < 0.15


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("skewed"), (60, 4, 0), seed=3)


def test_a_skewed_target_is_not_harmed(tmp_path, source_model, skewed):
    summary = audoformer.adapt(source_model, skewed, tmp_path, epochs=1, **QUICK)
    assert (summary.health["assumed_shares"], summary.accuracy_after, summary.warnings) == (
        "estimated",
        100,
        [],
    )
    assert {"agreement", "class_shares", "changed_share", "class_ami", "nuclear_norm"} <= logged(
        tmp_path, "refresh"
    )[0].keys()


def test_harm_is_announced_without_labels(command, tmp_path, skewed):
    (tmp_path / "paths.txt").write_text("\n".join(map(str, skewed.rglob("*.jpg"))))
    status, out, err = command(
        "adapt --model {model} --data {tmp}/paths.txt --out {tmp}/o --method shot"
        " --epochs 6 --batch-size 16 --lr 0.1"
    )
    summary = json.loads((tmp_path / "o/summary.json").read_text())
    assert status == 0 and audoformer.evaluate(tmp_path / "o", skewed, **QUICK).accuracy < 70
    assert summary["accuracy_after"] is None and summary["health"]["verdict"] in ("likely harm", "collapse")
    assert summary["warnings"][0] in err and "Keep the original" in out and "Use the adapted" not in out + err
    assert summary["kept"] == "fine-tuned"  # a peer does as it is told


def test_stated_shares_are_followed(tmp_path, source_model, target_images):
    (tmp_path / "shares.txt").write_text("back_pack: 1\nmug: 1\n")
    summary = audoformer.adapt(
        source_model, target_images, tmp_path / "o", class_shares=tmp_path / "shares.txt", **QUICK
    )
    assert summary.health["assumed_shares"] == "stated" and summary.health["after"]["class_shares"][1] == 0


def test_tensorboard_gets_the_logged_figures(tmp_path, source_model, target_images):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    audoformer.adapt(source_model, target_images, tmp_path, tensorboard=True, epochs=2, **QUICK)
    scalars = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("step/loss")
    assert [event.value for event in scalars] == pytest.approx([line["loss"] for line in logged(tmp_path)])
