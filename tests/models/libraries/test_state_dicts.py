"""A state dict loads under whatever names it has, and is exported under the same."""

import re
import sys
import types

import pytest
import torch
import torchvision
from safetensors.torch import load_file
from torch import nn

import audoformer
from audoformer import InputError
from tests.models.libraries import test_vits
from tests.models.libraries.support import assert_close, by_timm, by_us, on_our_pixels, shaken
from tests.models.libraries.test_any_classifier import adapted
from tests.models.libraries.test_checkpoints import NAMED, resnet, saved
from tests.support import CLASSES

WRAPPINGS = {
    "several outside": lambda key: f"_forward_module.module.model._orig_mod.net.{key}",
    "around a part": lambda key: key.replace("layer2.", "layer2.module."),
    "around each block": lambda key: re.sub(
        r"(layer\d\.\d\.)", r"\1_fsdp_wrapped_module._checkpoint_wrapped_module.", f"model.{key}"
    ),
    "around the head": lambda key: key.replace("fc.", "fc.module.1._orig_mod."),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_wrappers_at_any_depth(tmp_path, images, wrapping):
    module = resnet()
    state = {WRAPPINGS[wrapping](key): value for key, value in module.state_dict().items()}
    file = saved(tmp_path, {"checkpoint": {"model": state, "classes": CLASSES}})
    assert audoformer.load(file, **NAMED).classes == CLASSES
    assert_close(by_us(file, images, **NAMED), by_timm(module, images))
    audoformer.export(file, tmp_path / "back.pth", **NAMED)
    back = torch.load(tmp_path / "back.pth")["checkpoint"]["model"]
    torch.testing.assert_close(back, state, rtol=0, atol=0)


def test_two_models_that_differ_by_a_wrapper_are_refused(tmp_path):
    state = resnet(0).state_dict() | resnet(1).state_dict(prefix="module.")
    with pytest.raises(InputError, match="other layers"):
        audoformer.load(saved(tmp_path, state), **NAMED)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("normed", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
@pytest.mark.parametrize("form", ["file", "live"])
def test_a_head_under_weight_norm_goes_back_under_it(tmp_path, images, target_images, normed, form):
    module = resnet()
    shaken(normed(module.fc))
    model, named = (
        (saved(tmp_path, module.state_dict()), NAMED) if form == "file" else (module, {"image_size": 32})
    )
    assert_close(by_us(model, images, **named), by_timm(module, images))
    run = adapted(model, target_images, tmp_path / "run", epochs=0, **named)
    audoformer.export(run, tmp_path / "back.pth")
    module.load_state_dict(torch.load(tmp_path / "back.pth"))
    assert_close(by_timm(module, images), by_us(run, images))


def test_a_checkpoint_goes_back_with_its_entries_and_the_present_classes(tmp_path, images, target_images):
    module = resnet()
    state = module.state_dict(prefix="model.") | {"criterion.weight": torch.rand(3)}
    entries = {"classes": CLASSES, "epoch": 3, "hyper_parameters": {"num_classes": 3, "lr": 0.1}}
    entries |= {"class_to_idx": {name: at for at, name in enumerate(CLASSES)}}
    entries |= {"idx_to_class": dict(enumerate(CLASSES))}
    optimiser = {"state": {0: {"momentum_buffer": torch.ones(2)}}, "param_groups": []}
    file = saved(tmp_path, {"state_dict": state, "optimizer": optimiser, **entries})
    run = adapted(file, target_images, tmp_path / "run", epochs=0, **NAMED)
    audoformer.export(run, tmp_path / "back.pth")
    back = torch.load(tmp_path / "back.pth")
    weights = back.pop("state_dict")
    assert back == entries and weights.keys() == state.keys()
    assert torch.equal(weights["criterion.weight"], state["criterion.weight"])
    assert_close(by_us(tmp_path / "back.pth", images, **NAMED), by_us(run, images))

    (tmp_path / "classes.txt").write_text("mug: cup\nbike\n")
    audoformer.export(run, tmp_path / "two.pth", classes=tmp_path / "classes.txt")
    two = torch.load(tmp_path / "two.pth")
    assert (two["classes"], two["class_to_idx"]) == (["cup", "bike"], {"cup": 0, "bike": 1})
    assert (two["idx_to_class"], two["hyper_parameters"]["num_classes"]) == ({0: "cup", 1: "bike"}, 2)
    assert "criterion.weight" not in two["state_dict"]


def test_classes_that_lie_among_the_weights_stay_there(tmp_path):
    state = resnet().state_dict() | {"classes": tuple(CLASSES)}
    audoformer.export(state, tmp_path / "back.pth", **NAMED)
    back = torch.load(tmp_path / "back.pth")
    assert back.keys() == state.keys() and back["classes"] == tuple(CLASSES)


@pytest.mark.parametrize("family", ["vit", "dinov2", "registers"])
def test_a_transformers_state_dict_keeps_the_layers_former_names(tmp_path, images, family):
    folder = test_vits.save_transformers(tmp_path / "original", family)
    state = {f"model.{key}": value for key, value in load_file(folder / "model.safetensors").items()}
    assert_close(by_us(state, images, backbone=folder), by_us(folder, images))
    audoformer.export(state, tmp_path / "back.safetensors", backbone=folder)
    back = load_file(tmp_path / "back.safetensors")
    assert back.keys() == state.keys()
    assert_close(by_us(back, images, backbone=folder), by_us(folder, images))


@pytest.mark.parametrize("name", ["densenet121", "mnasnet0_5", "vit_b_32", "googlenet"])
def test_torchvisions_published_files_load_by_name(tmp_path, monkeypatch, images, name):
    def get_model(name, **options):
        """ViT-B would take longer than the other three together."""
        if name == "vit_b_32":
            return torchvision.models.VisionTransformer(
                224, 32, 1, 2, 8, 8, num_classes=options["num_classes"]
            )
        return torchvision.models.get_model_builder(name)(**options)

    published = {"transform_input": True, "init_weights": False} if name == "googlenet" else {}
    module = shaken(get_model(name, num_classes=1000, **published), 0.01)
    state = {}
    for key, value in module.state_dict().items():
        key = re.sub(r"(denselayer\d+\.(norm|conv))(\d)", r"\1.\3", key)
        state[key.replace("mlp.0", "mlp.linear_1").replace("mlp.3", "mlp.linear_2")] = value
    monkeypatch.setattr(torchvision.models, "get_model", get_model)
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: state)
    model = audoformer.load(f"torchvision/{name}")
    assert_close(by_us(model, images[:1]), on_our_pixels(module, model, images[:1]))
    audoformer.export(model, tmp_path / "back.pth")
    assert not any(module.load_state_dict(torch.load(tmp_path / "back.pth")))


def test_a_wrapped_mnasnet_goes_back_with_the_version_that_it_insists_on(tmp_path):
    wrapped = nn.ModuleDict({"net": torchvision.models.mnasnet0_5(num_classes=3)})
    audoformer.export(wrapped.state_dict(), tmp_path / "back.pth", backbone="torchvision/mnasnet0_5")
    assert not any(wrapped.load_state_dict(torch.load(tmp_path / "back.pth")))


def pickled_as(qualified, monkeypatch):
    """An object of a class from a package that is not installed."""
    package, _, name = qualified.rpartition(".")
    kind = type(name, (), {"__module__": package})
    for depth in range(package.count(".") + 1):
        place = package.rsplit(".", depth)[0]
        monkeypatch.setitem(sys.modules, place, types.SimpleNamespace(**{name: kind}))
    return kind()


@pytest.mark.parametrize(
    ("qualified", "message"),
    [
        ("ultralytics.nn.tasks.ClassificationModel", r"Ultralytics .*`YOLO\(file\).model`"),
        ("models.yolo.ClassificationModel", "Ultralytics"),
        ("fastcore.foundation.L", "fastai .*`learn.model`"),
        ("fastai.learner.Learner", "fastai"),
    ],
)
def test_another_frameworks_pickle_is_named(tmp_path, monkeypatch, qualified, message):
    file = saved(tmp_path, {"model": resnet().state_dict(), "opt": pickled_as(qualified, monkeypatch)})
    with pytest.raises(InputError, match=message):
        audoformer.load(file)


@pytest.mark.filterwarnings("ignore")
def test_other_formats_are_named(tmp_path):
    head = [nn.Identity(), nn.Flatten(), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4), nn.ReLU()]
    head += [nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3)]
    torch.save(nn.Sequential(nn.Conv2d(3, 4, 3), nn.Sequential(*head)).state_dict(), tmp_path / "fastai.pth")
    torch.jit.trace(nn.Linear(2, 2), torch.ones(2)).save(tmp_path / "script.pt")
    (tmp_path / "model.onnx").write_bytes(b"\x08\x08\x12\x07pytorch")
    (tmp_path / "model.keras").write_bytes(b"PK")
    (tmp_path / "lfs.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    messages = {"fastai.pth": "a fastai file", "script.pt": "TorchScript", "model.keras": "Keras"}
    messages |= {"model.onnx": "ONNX file.*PyTorch model that it was made from", "lfs.safetensors": "LFS"}
    for name, message in messages.items():
        for named in ({}, NAMED):
            with pytest.raises(InputError, match=message):
                audoformer.load(tmp_path / name, **named)
