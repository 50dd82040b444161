"""What a run says of the accuracy of the model that it hands back."""

import json

import pytest
import timm
import torch

import audoformer
from tests.support import QUICK, TINY


def test_a_good_model_gets_a_high_estimate_and_no_warning(command, tmp_path, source_model):
    status, out, _ = command("adapt --model {model} --data {source} --out {tmp}/o --epochs 0")
    summary = json.loads((tmp_path / "o/summary.json").read_text())
    low, high = summary["health"]["accuracy_range"]
    assert status == 0 and summary["accuracy_after"] == 100
    assert 90 < summary["estimated_accuracy"] <= high and low < summary["estimated_accuracy"]
    assert summary["health"]["warning"] is None and out.startswith("Estimated accuracy on later images")
    assert summary["changed_predictions"] == 0 and summary["health"]["verdict"] == "unverified"


@pytest.mark.filterwarnings("ignore:Nothing states")
def test_a_blind_model_is_the_first_thing_said(command, tmp_path):
    torch.manual_seed(0)
    module = timm.create_model("vit_tiny_patch16_224", num_classes=3, **TINY)
    torch.nn.init.zeros_(module.patch_embed.proj.weight)
    timm.models._hub.save_for_hf(module, tmp_path / "blind", model_args=TINY, safe_serialization=True)
    status, out, _ = command("adapt --model {tmp}/blind --data {target} --out {tmp}/o")
    summary = json.loads((tmp_path / "o/summary.json").read_text())
    assert status == 0 and out.startswith("The model gives 100% of the images one class")
    assert summary["health"]["accuracy_range"][0] <= 33.4 and summary["estimated_accuracy"] < 70
    assert summary["health"]["verdict"] != "no sign of harm" and "calibrated" not in out
    assert "cannot see what is in them" in audoformer.report(tmp_path / "o", quiet=True).read_text()


def test_a_method_that_mends_a_broken_model_is_not_called_harmful(tmp_path, source_images, target_images):
    """The stored statistics are those of other images, so the original gives every image one class."""
    torch.manual_seed(0)
    resnet = timm.create_model("test_resnet", num_classes=3)
    settings = QUICK | {"image_size": 32}
    audoformer.train_source(source_images, tmp_path / "source", backbone=resnet.eval(), **settings)
    broken = audoformer.load(tmp_path / "source")
    for layer in broken.backbone.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_mean += 3
    summary = audoformer.adapt(broken, target_images, tmp_path / "run", method="tent", **QUICK)
    assert summary.accuracy_after > summary.accuracy_before + 20
    assert summary.health["verdict"] in ("no sign of harm", "unverified")
