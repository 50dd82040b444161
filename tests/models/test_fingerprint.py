"""What was computed from a model is used only with that model."""

import json
import shutil
from dataclasses import replace

import pytest
import timm
import torch
from PIL import ImageFile
from torch import nn

import audoformer
from audoformer import InputError
from audoformer.models.fingerprint import Fingerprint, fingerprint
from audoformer.models.libraries.rebuilding import record
from audoformer.training.feeds import StateFeed
from tests.support import QUICK, assert_same_training, predictions

OPENING = {"image_size": 32, "mean": "0.5", "std": "0.5"}
ONE_PASS = QUICK | OPENING | {"epochs": 0}


class Shift(nn.Module):
    """Its attribute is in neither the state dict nor the module's repr."""

    amount = 0.0

    def forward(self, x):
        return x + self.amount


def small_network(**batch_norm):
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv2d(width, 8, 3), nn.BatchNorm2d(8, **batch_norm), nn.ReLU()) for width in (3, 8)
    ]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)).eval()


def transformers_network():
    import transformers

    sizes = {"hidden_sizes": [8, 8], "depths": [1, 1], "num_stages": 2, "num_labels": 3}
    return transformers.ConvNextForImageClassification(transformers.ConvNextConfig(**sizes))


@pytest.mark.parametrize(
    "build",
    [small_network, lambda: timm.create_model("test_resnet", num_classes=3), transformers_network],
    ids=["traced", "timm", "transformers"],
)
def test_a_live_model_is_the_one_that_its_run_holds(build, target_images, tmp_path):
    torch.manual_seed(0)
    model = audoformer.load(build(), **OPENING)
    record(model.backbone)
    audoformer.adapt(model, target_images, tmp_path, **ONE_PASS)
    stored = audoformer.load(tmp_path)
    assert fingerprint(model).same_encoder(fingerprint(stored))
    model.classifier.load_state_dict(stored.classifier.state_dict())
    assert fingerprint(model).same_model(fingerprint(stored))


def test_it_bears_rounding_and_json_but_no_other_change(source_model):
    model = audoformer.load(source_model)
    first = fingerprint(model)
    stored = Fingerprint.from_json(json.loads(json.dumps(first.to_json())))
    assert first.same_model(replace(stored, embeddings=[value * (1 + 1e-5) for value in stored.embeddings]))

    model.classifier.bias.data[0] += 1e-6
    assert first.same_encoder(fingerprint(model)) and not first.same_model(fingerprint(model))
    assert fingerprint(model, unchanged_encoder=first).same_model(fingerprint(model))

    model.backbone.vit.blocks[0].norm1.eps = 1.0
    changed = fingerprint(model)
    assert changed.encoder_digest == first.encoder_digest and not changed.same_encoder(first)


@pytest.mark.parametrize("settings", [{"epochs": 0}, {"epochs": 1, "train_blocks": 1}], ids=str)
def test_nothing_cached_is_used_after_an_attribute_changed(source_model, target_images, tmp_path, settings):
    def adapt(name, cache):
        audoformer.adapt(model, target_images, tmp_path / name, cache_dir=cache, **QUICK | settings)
        return predictions(tmp_path / name / "predictions.csv")

    model = audoformer.load(source_model)
    model.backbone.vit.norm_pre = Shift()
    original = fingerprint(model)
    first = adapt("first", tmp_path / "cache")
    model.backbone.vit.norm_pre.amount = torch.linspace(-3, 3, 32)
    assert not fingerprint(model).same_encoder(original)
    assert adapt("second", tmp_path / "cache") == adapt("uncached", "off") != first


def test_views_that_are_half_zeros_are_computed_again(source_model, target_images, tmp_path, monkeypatch):
    settings = QUICK | {"epochs": 1, "train_blocks": 1, "cache_dir": tmp_path / "cache"}
    audoformer.adapt(source_model, target_images, tmp_path / "first", **settings)
    for file in (tmp_path / "cache").iterdir():
        content = file.read_bytes()
        file.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    audoformer.adapt(source_model, target_images, tmp_path / "second", **settings)
    assert_same_training(tmp_path / "first", tmp_path / "second", tolerance=0)
    monkeypatch.setattr(StateFeed, "_state", None)  # the damaged rows have been replaced
    audoformer.adapt(source_model, target_images, tmp_path / "third", **settings)


def test_a_cut_jpeg_that_pillow_was_told_to_accept_is_bad_later(
    source_model, target_images, tmp_path, monkeypatch
):
    photos = shutil.copytree(target_images, tmp_path / "photos")
    (photos / "bike/cut.jpg").write_bytes((photos / "bike/bike_0.jpg").read_bytes()[:-30])
    with monkeypatch.context() as patch:
        patch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
        assert audoformer.adapt(source_model, photos, tmp_path / "first", epochs=0, **QUICK).images == 38
    with pytest.raises(InputError, match=r"cut\.jpg"):
        audoformer.adapt(source_model, photos, tmp_path / "second", epochs=0, **QUICK)


def test_batch_statistics_are_named_and_never_cached(target_images, tmp_path, embedding_cache, capsys):
    summary = audoformer.adapt(small_network(track_running_stats=False), target_images, tmp_path, **ONE_PASS)
    assert any("no running statistics" in warning for warning in summary.warnings)
    assert not embedding_cache.exists()
    audoformer.predict(tmp_path, target_images, **QUICK | {"quiet": False})
    assert "no running statistics" in capsys.readouterr().err
