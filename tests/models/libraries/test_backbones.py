import json
import shutil

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from audoformer import InputError
from tests.support import tiny_model

SMALL = {
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "image_size": 40,
    "patch_size": 8,
}


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def loaded(name, size):
    return tiny_model(name, image_size=size).eval()


@torch.no_grad()
def assert_same_tokens(ours, theirs, size):
    images = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    options = {} if "dinov2" in theirs.config.model_type else {"interpolate_pos_encoding": True}
    expected = theirs.eval()(images, **options).last_hidden_state
    pooled = expected[:, : 2 if theirs.config.model_type == "deit" else 1].mean(dim=1)
    torch.testing.assert_close(ours.backbone.vit.forward_features(images), expected, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(ours.backbone(images)[0], pooled, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("size", [40, 24, 56])
@pytest.mark.parametrize(
    ("kind", "head", "extra"),
    [
        ("ViT", "ForImageClassification", {"intermediate_size": 100}),
        ("ViT", "Model", {"intermediate_size": 96, "qkv_bias": False}),
        ("DeiT", "ForImageClassificationWithTeacher", {"intermediate_size": 96}),
        ("Dinov2", "Model", {"use_swiglu_ffn": True}),
        ("Dinov2WithRegisters", "ForImageClassification", {"num_register_tokens": 3}),
    ],
)
def test_converted_weights_give_the_features_of_transformers(tmp_path, transformers, kind, head, extra, size):
    torch.manual_seed(0)
    theirs = getattr(transformers, kind + head)(getattr(transformers, kind + "Config")(**SMALL, **extra))
    for weight in theirs.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    theirs.save_pretrained(tmp_path, max_shard_size="50KB" if size == 24 else "1GB")
    assert_same_tokens(loaded(tmp_path, size), theirs.base_model, size)


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "size", "mean", "std"),
    [
        ("google/vit-base-patch16-224", 128, (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
        ("facebook/dinov2-small", 56, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ],
)
def test_published_weights_give_the_features_of_transformers(transformers, name, size, mean, std):
    ours = loaded(name, size)
    assert (ours.preprocessing.mean, ours.preprocessing.std) == (mean, std)
    assert_same_tokens(ours, transformers.AutoModel.from_pretrained(name), size)


@pytest.mark.parametrize("name", ["deit_tiny_distilled_patch16_224.fb_in1k", "vit_tiny_patch16_224"])
def test_a_timm_name_loads_timms_weights_and_normalisation(tmp_path, monkeypatch, name):
    theirs = timm.create_model(name).eval()
    save_file(theirs.state_dict(), tmp_path / "weights.safetensors")
    create = timm.create_model
    overlay = {"file": str(tmp_path / "weights.safetensors"), "custom_load": False}
    monkeypatch.setattr(timm, "create_model", lambda *a, **k: create(*a, **k, pretrained_cfg_overlay=overlay))
    ours, images = loaded(name, 224), torch.randn(1, 3, 224, 224)
    assert ours.preprocessing.mean == theirs.pretrained_cfg["mean"]
    expected = theirs.forward_head(theirs.forward_features(images), pre_logits=True)
    torch.testing.assert_close(ours.backbone(images)[0], expected)


def test_a_folder_that_timm_saved_loads_with_its_normalisation(tmp_path):
    theirs = timm.create_model("deit3_small_patch16_224", depth=2, num_classes=7).eval()
    timm.models._hub.save_for_hf(theirs, tmp_path, model_args={"depth": 2}, safe_serialization=False)
    ours, images = loaded(tmp_path, 224), torch.randn(1, 3, 224, 224)
    assert ours.preprocessing.std == theirs.pretrained_cfg["std"]
    torch.testing.assert_close(ours.backbone(images)[0], theirs.forward_features(images)[:, 0])


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("resnet81", 32, "no such folder, file or timm model"),
        ("./nowhere", 32, "no such folder"),
        (None, 30, "24 or 32"),
    ],
)
def test_an_unusable_backbone_or_size_is_refused(backbone, name, size, message):
    with pytest.raises(InputError, match=message):
        loaded(name or backbone, size)


def test_a_backbone_folder_cannot_make_code_run(tmp_path, backbone):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    shutil.copy(backbone / "config.json", tmp_path)
    torch.save({"weights": Payload()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="more than weights"):
        loaded(tmp_path, 32)
    config = {"architecture": "vit_tiny_patch16_224", "model_args": {"checkpoint_path": "pytorch_model.bin"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="checkpoint_path"):
        loaded(tmp_path, 32)
    assert not (tmp_path / "ran").exists()


def test_weights_that_are_missing_are_named(tmp_path, backbone):
    shutil.copy(backbone / "config.json", tmp_path)
    state = load_file(backbone / "model.safetensors")
    del state["blocks.1.mlp.fc1.bias"]
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"blocks\.1\.mlp\.fc1\.bias"):
        loaded(tmp_path, 32)
