"""`--epochs 0`, and what is done only once."""

from collections import Counter
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import ImageDataset
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import audoformer
from audoformer.models import fingerprint
from audoformer.models.vit_backbone import ViTBackbone
from audoformer.reports.stored_run import StoredRun
from tests.support import CLASSES, QUICK, predictions, weights


@pytest.fixture
def counts(monkeypatch):
    """How many images were opened, and how many went through the first block."""
    counted, open_image, first_layers = Counter(), Image.open, ViTBackbone._patch_tokens
    monkeypatch.setattr(Image, "open", lambda *a, **k: counted.update(opened=1) or open_image(*a, **k))
    monkeypatch.setattr(
        ViTBackbone, "_patch_tokens", lambda b, x: counted.update(encoded=len(x)) or first_layers(b, x)
    )
    monkeypatch.setattr(fingerprint, "_IMAGES", 0)  # its fixed batch is not the user's
    return counted


@pytest.mark.parametrize("settings", [{"epochs": 0}, {"epochs": 2, "train_blocks": 1}], ids=str)
def test_each_image_is_decoded_and_encoded_once(tmp_path, source_model, target_images, counts, settings):
    audoformer.adapt(source_model, target_images, tmp_path, **settings, **QUICK)
    assert counts == {"opened": 37, "encoded": 37}


def test_one_pass_is_one_fit_of_the_adapter_and_a_whole_run(tmp_path, source_model, target_images):
    summary = audoformer.adapt(source_model, target_images, tmp_path, epochs=0, **QUICK)
    rows, model = predictions(tmp_path / "predictions.csv"), audoformer.load(source_model)
    with torch.no_grad():
        embeddings = model.backbone.embed(
            torch.stack([model.preprocess(Image.open(r["path"])) for r in rows])
        )
        adapter = audoformer.Adapter().fit(embeddings, logits := model.classify(embeddings)[1])
    confidences, labels = adapter.predict_proba(embeddings, logits).max(dim=1)
    assert [row["label"] for row in rows] == [CLASSES[at] for at in labels]
    assert [float(row["confidence"]) for row in rows] == pytest.approx(confidences.tolist(), abs=1e-3)
    assert summary.accuracy_after > summary.accuracy_before
    assert audoformer.evaluate(tmp_path, target_images, **QUICK).accuracy == summary.accuracy_after
    old, new = weights(source_model), weights(tmp_path)
    assert all(torch.equal(old[key], new[key]) for key in old if key.startswith("backbone."))
    assert summary.health["verdict"] in audoformer.report(tmp_path, quiet=True).read_text()


def test_a_dataset_is_read_once_and_never_written_out(tmp_path, source_model, target_images, monkeypatch):
    class Counting(ImageFolder):
        def __getitem__(self, index):
            reads[index] += 1
            return super().__getitem__(index)

    reads = Counter()
    audoformer.adapt(source_model, Counting(target_images), tmp_path, epochs=0, **QUICK)
    assert reads == dict.fromkeys(range(37), 1)
    run = StoredRun(tmp_path)
    to_label = {*run.review_order[:30], *run.suggested}
    assert {file.name for file in tmp_path.rglob("*.png")} == {f"item-{at}.png" for at in to_label}


@pytest.mark.parametrize(
    "kind", ["subset", "concatenated", "dicts", "to_tensor", "timm", "renumbered", "arrays", "features"]
)
def test_datasets_as_people_have_them(tmp_path, source_model, target_images, kind):
    for name in CLASSES[1:]:
        (tmp_path / name).symlink_to(target_images / name)
    two = ImageFolder(tmp_path)

    class HuggingFace(list):
        features = MappingProxyType({"image": None, "label": SimpleNamespace(names=two.classes)})

    dataset = {
        "subset": Subset(two, range(24)),
        "concatenated": ConcatDataset([Subset(two, range(12, 24)), Subset(two, range(12))]),
        "dicts": [{"image": image, "label": two.classes[label]} for image, label in two],
        "to_tensor": ImageFolder(tmp_path, ToTensor()),
        "features": HuggingFace({"image": image, "label": label} for image, label in two),
        "timm": ImageDataset(str(tmp_path)),
        "renumbered": ImageFolder(tmp_path, target_transform=lambda label: label + 1),
        "arrays": [(np.asarray(image) / 255, two.classes[label]) for image, label in two],
    }[kind]
    assert audoformer.evaluate(source_model, dataset, **QUICK) == audoformer.evaluate(
        source_model, tmp_path, **QUICK
    )


def test_a_dataset_trains_a_source(tmp_path, backbone, source_images):
    summary = audoformer.train_source(
        ImageFolder(source_images), tmp_path, backbone=backbone, image_size=32, **QUICK
    )
    assert summary.accuracy_after == 100 and audoformer.load(tmp_path).classes == CLASSES
