"""Classifiers that are no plain ViT: the same predictions on the way in, in the run, and on the way out."""

import copy
import json

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from safetensors.torch import load_file
from torch import nn

import audoformer
from audoformer import InputError
from audoformer.models.libraries.transformers_models import weights_as_in_files
from tests.models.libraries.support import (
    approving_judge,
    assert_close,
    by_timm,
    by_transformers,
    by_us,
    on_our_pixels,
    shaken,
)
from tests.support import CLASSES, QUICK, TINY, assert_same_training, predictions, weights

TIMM = {
    "resnet": ("test_resnet", {}, 4),
    "convnext": ("test_convnext", {}, 4),
    "efficientnet": ("test_efficientnet", {}, 5),
    "swin": (
        "swin_tiny_patch4_window7_224",
        {"img_size": 32, "embed_dim": 12, "depths": (1, 1), "num_heads": (1, 2), "window_size": 4},
        2,
    ),
    "eva": (
        "eva02_tiny_patch14_224",
        {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 3, "num_heads": 2},
        3,
    ),
    "two heads": ("efficientformerv2_s0", {"img_size": 32}, 4),
    "convolution as head": ("dla46x_c", {}, 6),
}
SQUARE = {"height": 32, "width": 32}
TRANSFORMERS = {
    "resnet": (
        "ResNet",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
        "ConvNext",
        {"size": {"shortest_edge": 32}, "crop_pct": 0.875},
    ),
    "swin": (
        "Swin",
        {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4},
        "ViT",
        {"size": SQUARE},
    ),
    "blue first": (
        "MobileViTV2",
        {"image_size": 64, "width_multiplier": 0.125},
        "MobileViT",
        {"size": {"shortest_edge": 72}, "crop_size": 64},
    ),
    "relu vit": (
        "ViT",
        {
            "image_size": 32,
            "patch_size": 8,
            "hidden_size": 16,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "intermediate_size": 16,
            "hidden_act": "relu",
        },
        "ViT",
        {"size": SQUARE},
    ),
}
PIXELS = {"image_size": 32, "mean": (0.5, 0.4, 0.3), "std": 0.25}


class Plain(nn.Module):
    def __init__(self, outputs=3, channels=3, bias=True):
        super().__init__()
        torch.manual_seed(0)
        self.conv1, self.conv2 = nn.Conv2d(channels, 8, 3, 2), nn.Conv2d(8, 16, 3, 2)
        self.norm = nn.BatchNorm2d(16)
        self.register_buffer("gain", torch.rand(1, 16, 1, 1) + 1, persistent=False)
        self.head = nn.Sequential(nn.Dropout(0.5), nn.Linear(16, outputs, bias))

    def forward(self, images):
        x = self.norm(self.conv2(F.relu(self.conv1(images)))) * self.gain + torch.arange(
            7, device=images.device
        )
        return self.head(F.adaptive_avg_pool2d(x.relu(), 1).view(x.size(0), -1)).squeeze(1)


class Tempered(Plain):
    def __init__(self, learnt):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor([2.5])) if learnt else 0.07

    def forward(self, images):
        return super().forward(images) / self.temperature


def adapted(model, data, out, **settings):
    with approving_judge():
        audoformer.adapt(model, data, out, **QUICK | {"epochs": 1, "train_blocks": 1} | settings)
    return out


def save_transformers(folder, family):
    kind, shape, processor, options = TRANSFORMERS[family]
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**shape, id2label=dict(enumerate(CLASSES)))
    shaken(getattr(transformers, f"{kind}ForImageClassification")(config)).save_pretrained(folder)
    getattr(transformers, f"{processor}ImageProcessor")(**options).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("family", TIMM)
def test_a_timm_model_comes_in_adapts_and_goes_back(tmp_path, family, images, target_images):
    name, arguments, stages = TIMM[family]
    torch.manual_seed(0)
    module = shaken(timm.create_model(name, num_classes=3, **arguments), 0.02)
    assert_close(by_us(module, images, image_size=32), by_timm(module, images))
    assert audoformer.load(module).backbone.depth == stages
    run = adapted(module, target_images, tmp_path / "run", image_size=32)
    audoformer.export(run, tmp_path / "back")
    back = timm.create_model(f"local-dir:{tmp_path / 'back'}", pretrained=True)
    assert_close(by_timm(back, images, None), by_us(run, images))
    assert_close(by_us(tmp_path / "back", images), by_us(run, images))
    assert not torch.allclose(by_timm(back, images), by_timm(module, images), atol=1e-3)


@pytest.mark.parametrize("family", TRANSFORMERS)
def test_a_transformers_model_comes_in_adapts_and_goes_back(tmp_path, family, images, target_images):
    original = save_transformers(tmp_path / "original", family)
    expected = by_transformers(original, images)[0]
    assert_close(by_us(original, images), expected)
    assert_close(
        by_us(transformers.AutoModelForImageClassification.from_pretrained(original), images), expected
    )
    run = adapted(original, target_images, tmp_path / "run")
    audoformer.export(run, tmp_path / "back")
    logits, names = by_transformers(tmp_path / "back", images)
    assert_close(logits, by_us(run, images))
    assert names == dict(enumerate(CLASSES)) and not torch.allclose(logits, expected, atol=1e-3)


def test_a_torchvision_state_dict_comes_in_adapts_and_goes_back(tmp_path, images, target_images):
    torch.manual_seed(0)
    module = torchvision.models.shufflenet_v2_x0_5()
    module.fc = nn.Sequential(nn.Dropout(), nn.Linear(1024, 3))
    torch.save(shaken(module, 0.02).state_dict(), tmp_path / "best.pth")
    named = {"backbone": "torchvision/shufflenet_v2_x0_5"}
    transform = torchvision.models.ShuffleNet_V2_X0_5_Weights.DEFAULT.transforms()
    assert_close(
        by_us(tmp_path / "best.pth", images, **named), module(torch.stack(list(map(transform, images))))
    )
    run = adapted(tmp_path / "best.pth", target_images, tmp_path / "run", image_size=32, **named)
    audoformer.export(run, tmp_path / "back.pth")
    module.load_state_dict(torch.load(tmp_path / "back.pth"))
    assert_close(on_our_pixels(module, run, images), by_us(run, images))


@pytest.mark.parametrize(
    "kind",
    ["plain", "one logit", "grey", "no bias", "torchvision's ViT", "temperature", "learnt temperature"],
)
def test_a_module_is_stored_whole_and_goes_back_as_a_state_dict(tmp_path, kind, images, target_images):
    module = Plain(1 if kind == "one logit" else 3, 1 if kind == "grey" else 3, kind != "no bias")
    if kind.endswith("temperature"):
        module = Tempered(kind.startswith("learnt"))
    if kind.startswith("torchvision"):
        module = shaken(torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=3))

    def theirs(model, **settings):
        logits = on_our_pixels(module, model, images, **settings)
        return torch.stack([0 * logits, logits], dim=1) if kind == "one logit" else logits

    assert_close(by_us(module, images, **PIXELS), theirs(module, **PIXELS))
    untouched = copy.deepcopy(module.train().state_dict())
    run = adapted(module, target_images, tmp_path / "run", **PIXELS)
    torch.testing.assert_close(module.state_dict(), untouched, rtol=0, atol=0)
    assert module.training
    written, again = predictions(run / "predictions.csv"), audoformer.predict(run, target_images, **QUICK)
    assert [float(row["confidence"]) for row in written] == pytest.approx(
        [r.confidence for r in again], abs=1e-3
    )
    run = adapted(run, target_images, tmp_path / "again", method="shot")
    audoformer.export(run, tmp_path / "back")
    module.load_state_dict(load_file(tmp_path / "back/model.safetensors"))
    assert_close(theirs(run).softmax(dim=1), by_us(run, images).softmax(dim=1))
    assert_close(by_us(run, images[:1]), by_us(run, images)[:1])


def test_a_stored_trace_cannot_reach_files(tmp_path, target_images):
    run = adapted(Plain(), target_images, tmp_path / "run", epochs=0, **PIXELS)
    config = (run / "config.json").read_text()
    for operation in ("aten.save.default", "aten.from_file.default", "os.system.default"):
        (run / "config.json").write_text(config.replace("aten.relu.default", operation))
        with pytest.raises(InputError, match="not one of PyTorch's own tensor operations"):
            audoformer.load(run)


@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, torch.compile, lambda m: nn.DataParallel(torch.compile(m))]
)
def test_a_wrapper_changes_nothing(images, wrap):
    module = shaken(timm.create_model("vit_tiny_patch16_224", num_classes=3, **TINY))
    module.head = nn.Sequential(nn.Dropout(), module.head)
    assert_close(by_us(wrap(module), images), by_timm(module, images))
    assert audoformer.load(wrap(module)).origin.library == "timm"


def test_a_module_that_turns_gradients_off_is_told_to_take_one_pass(tmp_path, target_images):
    module = Plain()
    module.conv2.register_forward_hook(lambda _, __, output: output.detach())
    module.norm = nn.Identity()
    with pytest.raises(InputError, match="--epochs 0"):
        adapted(module, target_images, tmp_path, **PIXELS)


def test_guessed_preprocessing_is_a_warning(tmp_path, target_images):
    summary = audoformer.adapt(Plain(), target_images, tmp_path, image_size=32, epochs=0, **QUICK)
    assert "--mean" in summary.warnings[0]


def test_only_the_last_stages_train_and_batch_norm_keeps_its_statistics(tmp_path, target_images):
    module = shaken(timm.create_model("test_resnet", num_classes=3), 0.02)
    run = adapted(module, target_images, tmp_path / "run", image_size=32, train_blocks=2)
    old, new = module.state_dict(), weights(run)
    changed = {key for key in old if not torch.equal(old[key], new.get(f"backbone.module.{key}", old[key]))}
    assert changed == {key for key, _ in module.named_parameters() if key.startswith(("layer3.", "layer4."))}


@pytest.mark.parametrize("settings", [{}, {"grad_checkpoint": True}], ids=str)
def test_cached_stages_run_once_and_train_as_the_reference_does(tmp_path, confusing_images, settings):
    module, seen = Plain(), []
    module.conv1.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].shape[0]))
    shared = PIXELS | {"epochs": 2, "flip": False, "live_banks": False}
    fast = adapted(module, confusing_images, tmp_path / "fast", **shared, **settings)
    assert sum(count for count in seen if isinstance(count, int) and count > 2) == 37
    assert_same_training(
        fast, adapted(module, confusing_images, tmp_path / "plain", **shared, reference=True)
    )


@pytest.mark.parametrize(
    "flag", [{"preset": "paper"}, {"adm_loss": True}, {"pseudo_labels": "centroids"}], ids=str
)
def test_a_setting_that_needs_a_vit_says_so(tmp_path, source_images, target_images, flag):
    with pytest.raises(
        InputError, match="attention of a plain ViT, DeiT or DINOv2, and this model is a Plain"
    ):
        audoformer.adapt(Plain(), target_images, tmp_path / "o", **PIXELS, **flag, **QUICK)
    with pytest.raises(InputError, match="plain ViT"):
        audoformer.run(
            source_images, target_images, tmp_path / "o", backbone=Plain(), **PIXELS, **flag, **QUICK
        )
    assert not (tmp_path / "o").exists()


@pytest.mark.parametrize(
    "form", ["timm without a head", "transformers without a head", "module", "headless module", "run"]
)
def test_source_takes_the_same_range(tmp_path, form, source_model, source_images, target_images):
    torch.manual_seed(0)
    backbone = {"module": Plain(), "run": source_model}.get(form) or timm.create_model(
        "test_resnet", num_classes=0
    )
    if form == "headless module":
        (backbone := Plain()).head = nn.Identity()
    if form.startswith("transformers"):
        config = transformers.ResNetConfig(**TRANSFORMERS["resnet"][1])
        transformers.ResNetModel(config).save_pretrained(backbone := tmp_path / "resnet")
    settings = QUICK | {"backbone": backbone, "image_size": 32, "train_blocks": 1, "epochs": 1}
    result = audoformer.run(source_images, target_images, tmp_path / "run", **settings)
    assert result.source.accuracy_after == 100
    assert (
        audoformer.evaluate(tmp_path / "run", target_images, **QUICK).accuracy
        == result.adapted.accuracy_after
    )
    assert json.loads((tmp_path / "run/source/config.json").read_text())["architecture"]["adm"] == (
        form == "run"
    )


@pytest.mark.parametrize("kind", ["timm", "module"])
def test_onnx_gives_the_runs_logits(tmp_path, kind, images, target_images):
    onnxruntime = pytest.importorskip("onnxruntime")
    module = Plain() if kind == "module" else shaken(timm.create_model("test_resnet", num_classes=3), 0.02)
    run = adapted(module, target_images, tmp_path / "run", epochs=0, **PIXELS)
    audoformer.export(run, tmp_path / "m.onnx")
    batch = torch.stack(list(map(audoformer.load(run).preprocess, images))).numpy()
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"])
    assert_close(torch.from_numpy(session.run(None, {"images": batch})[0]), by_us(run, images))


@pytest.mark.parametrize("epochs", [0, 1])
def test_on_the_simulated_card(tmp_path, card, target_images, epochs):
    for name, module in {"timm": timm.create_model("test_resnet", num_classes=3), "plain": Plain()}.items():
        run = adapted(module, target_images, tmp_path / name, device="cuda", epochs=epochs, **PIXELS)
        on_card, on_host = (
            audoformer.predict(run, target_images, **QUICK | {"device": d}) for d in ("cuda", "cpu")
        )
        assert [row.confidence for row in on_card] == pytest.approx([r.confidence for r in on_host], abs=1e-2)


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("resnet", {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}),
        ("swin", {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1]}),
        ("beit", {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}),
        ("timm_wrapper", {"architecture": "test_resnet"}),
    ],
)
def test_a_run_stores_the_weights_that_transformers_would_write(tmp_path, kind, sizes):
    library = transformers.AutoModelForImageClassification
    library.from_config(transformers.AutoConfig.for_model(kind, **sizes)).save_pretrained(tmp_path)
    stored = weights_as_in_files(library.from_pretrained(tmp_path))
    torch.testing.assert_close(stored, load_file(tmp_path / "model.safetensors"), rtol=0, atol=0)
