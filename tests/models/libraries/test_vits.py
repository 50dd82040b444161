"""ViTs from `transformers` and timm: the same predictions on the way in, and on the way out."""

import argparse
import copy
import json
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

import audoformer
from audoformer import InputError
from audoformer.models.vit_backbone import ViTBackbone
from tests.models.libraries.support import (
    approving_judge,
    assert_close,
    by_timm,
    by_transformers,
    by_us,
    shaken,
)
from tests.support import CLASSES, QUICK, TINY, logged, predictions, weights

SMALL = {"hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 3, "patch_size": 8}
SQUARE = {"height": 32, "width": 32}
SQUASHED = ("ViT", {"size": SQUARE})
CROPPED = ("DeiT", {"size": {"height": 37, "width": 37}, "crop_size": SQUARE})
SHORTER_SIDE = ("Bit", {"size": {"shortest_edge": 37}, "crop_size": SQUARE})
TRANSFORMERS = {
    "vit": ("ViT", "", {"intermediate_size": 96, "image_size": 32}, SQUASHED),
    "deit": ("DeiT", "", {"intermediate_size": 96, "image_size": 32}, CROPPED),
    "teacher": ("DeiT", "WithTeacher", {"intermediate_size": 96, "image_size": 32}, CROPPED),
    "dinov2": ("Dinov2", "", {"use_swiglu_ffn": True, "image_size": 56}, SHORTER_SIDE),
    "registers": ("Dinov2WithRegisters", "", {"num_register_tokens": 2, "image_size": 56}, SHORTER_SIDE),
}
TIMM = {
    "vit": ("vit_tiny_patch16_224", {}),
    "distilled": ("deit_tiny_distilled_patch16_224", {}),
    "pooled": ("deit3_small_patch16_224", {"global_pool": "avg", "drop_path_rate": 0.1}),
}


def opened(folder):
    return [Image.open(file) for file in sorted(folder.iterdir())]


def save_transformers(folder, family):
    transformers = pytest.importorskip("transformers")
    kind, head, extra, (processor, options) = TRANSFORMERS[family]
    torch.manual_seed(0)
    config = getattr(transformers, kind + "Config")(**SMALL, **extra, id2label=dict(enumerate(CLASSES)))
    model = shaken(getattr(transformers, f"{kind}ForImageClassification{head}")(config))
    model.save_pretrained(folder)
    getattr(transformers, processor + "ImageProcessor")(**options).save_pretrained(folder)
    return folder


def timm_model(family):
    name, arguments = TIMM[family]
    torch.manual_seed(0)
    return shaken(timm.create_model(name, num_classes=3, **TINY, **arguments))


@pytest.mark.parametrize("family", TRANSFORMERS)
def test_a_transformers_model_comes_in_adapts_and_goes_back(tmp_path, family, pictures, target_images):
    original, images = save_transformers(tmp_path / "original", family), opened(pictures)
    assert_close(by_us(original, images), by_transformers(original, images)[0])
    assert isinstance(audoformer.load(original).backbone, ViTBackbone)
    untouched = {file: file.read_bytes() for file in original.iterdir()}

    with approving_judge():
        summary = audoformer.adapt(original, target_images, tmp_path / "run", train_blocks=1, **QUICK)
    assert summary.accuracy_before == audoformer.evaluate(original, target_images, **QUICK).accuracy
    assert {file: file.read_bytes() for file in original.iterdir()} == untouched
    audoformer.export(tmp_path / "run", tmp_path / "back")
    logits, names = by_transformers(tmp_path / "back", images)
    assert_close(logits, by_us(tmp_path / "run", images))
    assert not torch.allclose(logits, by_us(original, images), atol=0.01)
    assert names == dict(enumerate(CLASSES))


@pytest.mark.parametrize("family", TIMM)
def test_a_timm_module_comes_in_adapts_and_goes_back(tmp_path, family, pictures, target_images):
    module, images = timm_model(family), opened(pictures)
    assert isinstance(audoformer.load(module).backbone, ViTBackbone)
    untouched = copy.deepcopy(module.state_dict())
    assert_close(by_us(module, images), by_timm(module, images))

    with approving_judge():
        audoformer.adapt(module, target_images, tmp_path / "run", **QUICK)
    torch.testing.assert_close(module.state_dict(), untouched, rtol=0, atol=0)
    audoformer.export(tmp_path / "run", tmp_path / "back")
    back = timm.create_model(f"local-dir:{tmp_path / 'back'}", pretrained=True)
    assert_close(by_timm(back, images), by_us(tmp_path / "run", images))
    assert_close(by_us(tmp_path / "back", images), by_us(tmp_path / "run", images))


@pytest.mark.parametrize("loader", ["torch", "memory", "dali"])
def test_every_loader_keeps_the_originals_preprocessing(pictures, loader):
    if loader == "dali":
        pytest.importorskip("nvidia.dali")
    module = timm_model("vit")
    confidences, labels = by_timm(module, opened(pictures)).softmax(dim=1).max(dim=1)
    rows = audoformer.predict(module, pictures, loader=loader, **QUICK)
    assert [int(row.label) for row in rows] == labels.tolist()
    assert_close(torch.tensor([row.confidence for row in rows]), confidences)


@pytest.mark.parametrize("form", ["safetensors", "trainer's checkpoint", "in memory"])
def test_a_state_dict_needs_only_its_architectures_name(tmp_path, pictures, form):
    module = timm.create_model("vit_tiny_patch16_224", num_classes=3, img_size=32)
    model = state = module.state_dict()
    if form == "safetensors":
        save_file(state, model := tmp_path / "w.safetensors")
    elif form != "in memory":
        wrapped = {"state_dict": {f"module.net.{key}": value for key, value in state.items()}}
        torch.save(wrapped | {"epoch": 3, "args": argparse.Namespace(lr=1)}, model := tmp_path / "w.pth.tar")
    images = opened(pictures)
    assert_close(by_us(model, images, backbone="vit_tiny_patch16_224"), by_timm(module, images))
    with pytest.raises(InputError, match="--backbone"):
        audoformer.load(model)
    with pytest.raises(InputError, match="do not match"):
        audoformer.load(model, backbone="vit_small_patch16_224")


@pytest.mark.parametrize("family", TRANSFORMERS)
def test_a_transformers_state_dict_takes_its_architecture_from_a_folder(tmp_path, family, pictures):
    original, images = save_transformers(tmp_path / "original", family), opened(pictures)
    from transformers import AutoModelForImageClassification

    tuned = shaken(AutoModelForImageClassification.from_pretrained(original))
    torch.save(tuned.state_dict(prefix="model."), tmp_path / "tuned.pth")
    with pytest.raises(InputError, match="from transformers, and --backbone names a timm model"):
        audoformer.load(tmp_path / "tuned.pth", backbone="vit_tiny_patch16_224")
    ours = by_us(tmp_path / "tuned.pth", images, backbone=original)
    shutil.copytree(original, tmp_path / "saved")
    tuned.save_pretrained(tmp_path / "saved")
    assert_close(ours, by_transformers(tmp_path / "saved", images)[0])


def test_a_state_dict_cannot_make_code_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"state_dict": Payload()}, tmp_path / "code.pth")
    torch.save({"a": torch.zeros(999)}, tmp_path / "cut.pth")
    (tmp_path / "cut.pth").write_bytes((tmp_path / "cut.pth").read_bytes()[:-50])
    for name in ("code.pth", "cut.pth"):
        with pytest.raises(InputError, match=f"{name} is damaged or holds more than weights"):
            audoformer.load(tmp_path / name, backbone="vit_tiny_patch16_224")
    assert not (tmp_path / "ran").exists()


def test_the_adm_is_distilled_once_where_it_is_needed_and_as_wide_as_the_model(tmp_path, target_images):
    audoformer.adapt(timm_model("vit"), target_images, tmp_path / "plain", **QUICK)
    assert logged(tmp_path / "plain", "distil") == []
    assert not any(key.startswith("adm.") for key in weights(tmp_path / "plain"))
    paper = QUICK | {"preset": "paper", "epochs": 1}
    audoformer.adapt(timm_model("vit"), target_images, tmp_path / "a", distil_epochs=6, **paper)
    losses = [line["loss"] for line in logged(tmp_path / "a", "distil")]
    assert len(losses) == 6 and losses == sorted(set(losses), reverse=True)
    assert len(weights(tmp_path / "a")["adm.conv3.weight"]) == TINY["embed_dim"]
    audoformer.adapt(tmp_path / "a", target_images, tmp_path / "b", **paper)
    assert logged(tmp_path / "b", "distil") == []


def test_classes_narrow_rename_and_merge_through_to_the_export(tmp_path, pictures, target_images):
    original, images = save_transformers(tmp_path / "original", "vit"), opened(pictures)
    (file := tmp_path / "classes.txt").write_text("mug: cup\nBack Pack: other\nbike: other\n")
    whole = by_us(original, images)
    assert_close(
        by_us(original, images, classes=file), torch.stack([whole[:, 2], whole[:, :2].amax(dim=1)], 1)
    )
    audoformer.adapt(original, target_images, tmp_path / "run", classes=file, method="im", lr=1.0, **QUICK)
    assert {row["label"] for row in predictions(tmp_path / "run/predictions.csv")} == {"cup", "other"}
    with pytest.raises(InputError, match="belongs to a run"):
        audoformer.predict(original, pictures, tmp_path / "run/predictions.csv")
    audoformer.export(tmp_path / "run", tmp_path / "back")
    logits, names = by_transformers(tmp_path / "back", images)
    ours = audoformer.predict(tmp_path / "run", pictures, **QUICK)
    assert [names[row] for row in logits.argmax(dim=1).tolist()] == [row.label for row in ours]


@pytest.mark.parametrize("kind", ["pil", "array", "bytes", "normalised"])
def test_a_dataset_in_memory_gives_what_its_files_give(pictures, kind):
    module, images = timm_model("vit"), opened(pictures)
    convert = {
        "pil": lambda image: image,
        "array": np.array,
        "bytes": lambda image: torch.from_numpy(np.array(image)).permute(2, 0, 1),
        "normalised": audoformer.load(module).preprocess,
    }[kind]
    expected = audoformer.predict(module, pictures, **QUICK)
    rows = audoformer.predict(module, [convert(image) for image in images], **QUICK)
    assert rows == [row._replace(path=str(at)) for at, row in enumerate(expected)]
    labelled = [(convert(image), int(row.label)) for image, row in zip(images, rows, strict=True)]
    assert audoformer.evaluate(module, labelled, **QUICK).accuracy == 100


def test_a_dataset_adapts_by_its_class_names(tmp_path, source_model, target_images):
    from torchvision.datasets import ImageFolder

    (tmp_path / "two").mkdir()
    for name in CLASSES[1:]:
        (tmp_path / "two" / name).symlink_to(target_images / name)
    summary = audoformer.adapt(source_model, ImageFolder(tmp_path / "two"), tmp_path / "run", **QUICK)
    assert summary.accuracy_before == audoformer.evaluate(source_model, tmp_path / "two", **QUICK).accuracy
    assert (
        "no picture" not in audoformer.report(tmp_path / "run", quiet=True).read_text()
    )  # so few are all kept
    shutil.rmtree(tmp_path / "run/review")
    assert "no picture" in audoformer.report(tmp_path / "run", quiet=True).read_text()
    with pytest.raises(InputError, match=r"Item 0 .*out of that range"):
        audoformer.predict(source_model, [255 * torch.rand(3, 32, 32)])


@pytest.mark.parametrize("origin", ["ours", "timm"])
def test_onnx_gives_the_logits_at_any_batch_size_and_says_how_to_use_them(
    tmp_path, source_model, pictures, origin
):
    onnxruntime = pytest.importorskip("onnxruntime")
    (tmp_path / "classes.txt").write_text("2: cup\n0: other\n1: other\n")
    model, settings = (
        (source_model, {})
        if origin == "ours"
        else (timm_model("distilled"), {"classes": tmp_path / "classes.txt"})
    )
    audoformer.export(model, tmp_path / "m.onnx", **settings)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"])
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["class_names"]) == (CLASSES if origin == "ours" else ["cup", "other"])
    how, square = json.loads(metadata["preprocessing"]), Image.open(pictures / "2.png")
    start = round((how["resize_to"] - how["centre_crop"]) / 2)
    resized = np.array(square.resize((how["resize_to"],) * 2, Image.Resampling[how["interpolation"].upper()]))
    pixels = (resized[start : start + 32, start : start + 32] * how["scale"] - how["mean"]) / how["std"]
    for count in (1, 7):
        batch = np.tile(pixels.transpose(2, 0, 1), (count, 1, 1, 1)).astype(np.float32)
        (logits,) = session.run(None, {"images": batch})
        assert_close(torch.from_numpy(logits), by_us(model, [square] * count, **settings))
    content = (tmp_path / "m.onnx").read_bytes()
    assert b"adm." not in content and b"site-packages" not in content
    with pytest.raises(InputError, match="--overwrite"):
        audoformer.export(model, tmp_path / "m.onnx")


@pytest.mark.pretrained
def test_the_published_imagenet_classifier_is_reproduced(pictures):
    pytest.importorskip("transformers")
    name, images = "google/vit-base-patch16-224", opened(pictures)[:2]
    torch.testing.assert_close(by_us(name, images), by_transformers(name, images)[0], rtol=1e-3, atol=1e-3)
    assert {"coffee mug", "crane (134)", "crane (517)"} <= set(audoformer.load(name).classes)
