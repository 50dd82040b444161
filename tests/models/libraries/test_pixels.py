"""The size and the resize that a model's images get."""

import json

import pytest
import timm
import torch
import transformers
from timm.data import create_transform, resolve_model_data_config
from torch import nn
from torchvision import transforms

import audoformer
from audoformer import InputError
from audoformer.models.vit_backbone import ViTBackbone
from tests.models.libraries.support import assert_close, by_timm, by_transformers, by_us, shaken
from tests.models.libraries.test_any_classifier import PIXELS, TRANSFORMERS, Plain, adapted, save_transformers
from tests.support import QUICK, TINY, predictions

RESIZES = {
    "squash": [transforms.Resize((32, 32))],
    "crop": [transforms.Resize(36), transforms.CenterCrop(32)],
}


@pytest.mark.parametrize("resize", RESIZES)
def test_resize_says_how_a_live_model_was_trained(tmp_path, resize, images, target_images, capsys):
    steps = [*RESIZES[resize], transforms.ToTensor(), transforms.Normalize(PIXELS["mean"], [0.25] * 3)]
    expected = torch.stack(list(map(transforms.Compose(steps), images)))
    (tmp_path / "config.yaml").write_text(f"resize: {resize}\n")
    run = adapted(
        Plain(),
        target_images,
        tmp_path / "run",
        epochs=0,
        config=tmp_path / "config.yaml",
        quiet=False,
        **PIXELS,
    )
    said = "squashed to 32 x 32" if resize == "squash" else "36 on the shorter side and cropped to 32 x 32"
    assert f"{said}, with mean 0.5,0.4,0.3 and std 0.25,0.25,0.25" in capsys.readouterr().err
    for model in (audoformer.load(Plain(), resize=resize, **PIXELS), audoformer.load(run)):
        assert_close(torch.stack(list(map(model.preprocess, images))), expected)


@pytest.mark.parametrize(("family", "resize"), [("resnet", "squash"), ("swin", "crop"), ("timm", "squash")])
def test_resize_wins_over_the_models_files_and_is_exported(tmp_path, images, family, resize):
    if family == "timm":
        model = shaken(timm.create_model("test_resnet", num_classes=3), 0.02)
    else:
        model = save_transformers(tmp_path / "original", family)
    expected = by_us(model, images, resize=resize)
    assert not torch.allclose(expected, by_us(model, images), atol=1e-4)
    audoformer.export(model, back := tmp_path / "back", resize=resize)
    if family == "timm":
        assert_close(by_timm(timm.create_model(f"local-dir:{back}", pretrained=True), images, None), expected)
    else:
        assert_close(by_transformers(back, images)[0], expected)


def test_resize_never_drops_what_else_a_processor_does(tmp_path):
    with pytest.raises(InputError, match="--resize"):
        audoformer.load(save_transformers(tmp_path, "blue first"), resize="squash")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("kind", ["source", "module", "transformers"])
def test_a_loaded_run_is_the_run(tmp_path, kind, source_model, target_images):
    run = source_model
    if kind != "source":
        model = Plain() if kind == "module" else save_transformers(tmp_path / "original", "blue first")
        pixels = PIXELS | {"resize": "crop"} if kind == "module" else {}
        run = adapted(model, target_images, tmp_path / "run", epochs=0, flip=False, **pixels)
    module = audoformer.load(run)
    state = {key: value.clone() for key, value in module.state_dict().items()}
    for given in (module, nn.DataParallel(module)):
        assert audoformer.predict(given, target_images, **QUICK) == audoformer.predict(
            run, target_images, **QUICK
        )
    summary = audoformer.adapt(module, target_images, tmp_path / "again", epochs=1, **QUICK)
    assert summary.inputs["flip"] == (kind == "source")
    assert audoformer.load(tmp_path / "again").preprocessing == module.preprocessing
    assert audoformer.load(tmp_path / "again").state_dict().keys() == state.keys()
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)


def vit(**arguments):
    torch.manual_seed(0)
    return shaken(timm.create_model("vit_tiny_patch16_224", num_classes=3, **TINY | arguments))


@pytest.mark.parametrize("form", ["live", "folder"])
def test_a_vit_that_takes_any_size_gets_its_stated_one(tmp_path, form, images, target_images):
    model = module = vit(dynamic_img_size=True)
    assert audoformer.load(module).preprocessing.image_size == 32
    module.pretrained_cfg = module.pretrained_cfg | {"input_size": (3, 48, 48)}
    if form == "folder":
        arguments = TINY | {"dynamic_img_size": True}
        timm.models._hub.save_for_hf(module, model := tmp_path / "vit", model_args=arguments)
    assert_close(by_us(model, images), by_timm(module, images, None))
    assert isinstance(audoformer.load(model).backbone, ViTBackbone)
    run = adapted(model, target_images, tmp_path / "run", preset="paper", distil_epochs=1)
    audoformer.export(run, tmp_path / "back.pth.tar")
    module.load_state_dict(torch.load(tmp_path / "back.pth.tar"))
    assert_close(by_us(run, images), by_timm(module, images, None))
    assert "<h2>Attention</h2>" in audoformer.report(run, quiet=True).read_text()


@pytest.mark.parametrize(
    "arguments",
    [
        {"img_size": (48, 32)},
        {"img_size": (24, 41)},
        {"patch_size": (8, 16)},
        {"img_size": 36},
        {"img_size": 36, "dynamic_img_pad": True, "dynamic_img_size": True},
        {"pos_embed": "none"},
        {"global_pool": "map", "class_token": False},
        {"global_pool": "avgmax"},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Nothing states")
def test_any_timm_vit_adapts(tmp_path, arguments, images, pictures, target_images):
    module = vit(**arguments)
    config = resolve_model_data_config(module) | {"input_size": (3, *module.patch_embed.img_size)}
    pixels = torch.stack(list(map(create_transform(**config), images)))
    assert_close(by_us(module, images), module(pixels))
    for loader in ("torch", "memory"):
        rows = audoformer.predict(module, pictures, loader=loader, **QUICK)
        assert_close(
            torch.tensor([row.confidence for row in rows]), module(pixels).softmax(dim=1).amax(dim=1)
        )
    run = adapted(module, target_images, tmp_path / "run")
    audoformer.export(run, tmp_path / "back.pth")
    module.load_state_dict(torch.load(tmp_path / "back.pth"))
    assert_close(by_us(run, images), module(pixels))


def test_a_rectangular_transformers_vit_comes_in_adapts_and_goes_back(tmp_path, images, target_images):
    shape = TRANSFORMERS["relu vit"][1] | {"image_size": [24, 40], "hidden_act": "gelu", "num_labels": 3}
    original = tmp_path / "original"
    shaken(transformers.ViTForImageClassification(transformers.ViTConfig(**shape))).save_pretrained(original)
    transformers.ViTImageProcessor(size={"height": 24, "width": 40}).save_pretrained(original)
    assert_close(by_us(original, images), by_transformers(original, images)[0])
    with pytest.raises(InputError, match="40 x 24"):
        audoformer.load(original, image_size=32)
    run = adapted(original, target_images, tmp_path / "run")
    assert len(predictions(run / "predictions.csv")) == 37
    audoformer.export(run, tmp_path / "back")
    assert_close(by_transformers(tmp_path / "back", images)[0], by_us(run, images))
    assert json.loads((tmp_path / "back/config.json").read_text())["image_size"] == [24, 40]


def test_a_rectangular_vit_is_a_backbone_and_a_timm_folder(tmp_path, images, source_images):
    module = vit(img_size=(48, 32))
    audoformer.export(module, tmp_path / "back")
    back = timm.create_model(f"local-dir:{tmp_path / 'back'}", pretrained=True)
    assert_close(by_us(tmp_path / "back", images), by_timm(back, images, None))
    audoformer.train_source(source_images, tmp_path / "source", backbone=module, epochs=1, **QUICK)
    assert audoformer.load(tmp_path / "source").preprocess(images[0]).shape == (3, 48, 32)
