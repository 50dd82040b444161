"""What an export is called, and that a changed backbone is in it."""

import copy
import shutil

import pytest
import timm
import torch
import torchvision
import transformers
from safetensors.torch import load_file
from torch import nn

import audoformer
from audoformer import InputError
from audoformer.models.libraries.rebuilding import record
from audoformer.runs.storage import model_files
from tests.models.libraries.support import assert_close, shaken
from tests.models.libraries.test_any_classifier import PIXELS, Plain, adapted, save_transformers
from tests.models.libraries.test_checkpoints import resnet
from tests.support import QUICK


def with_norm(norm):
    module = Plain()
    module.norm = norm(16)
    return module


def frozen_timm_resnet():
    module = resnet()
    timm.utils.freeze(module)
    return module


def fused():
    module = shaken(timm.create_model("test_efficientnet", num_classes=3), 0.02)
    assert any(isinstance(layer, timm.layers.BatchNormAct2d) for layer in module.modules())
    return module


# Each with the library that its folder is for.
MODULES = {
    "fused": (lambda folder: fused(), "timm"),
    "fused and synchronised": (lambda folder: timm.layers.convert_sync_batchnorm(fused()), "timm"),
    "frozen by timm": (lambda folder: frozen_timm_resnet(), "timm"),
    "transformers": (
        lambda folder: transformers.AutoModelForImageClassification.from_pretrained(
            save_transformers(folder, "resnet")
        ),
        "transformers",
    ),
    "plain": (lambda folder: Plain(), "traced"),
    "plain and frozen": (lambda folder: with_norm(torchvision.ops.FrozenBatchNorm2d), "traced"),
    "plain and synchronised": (lambda folder: with_norm(nn.SyncBatchNorm), "traced"),
}


def change_statistics_and_weights(module):
    """The same change for any copy of a model. It leaves the head alone, which is outside our backbone."""
    for layer in module.modules():
        if hasattr(layer, "running_mean"):
            ramp = torch.linspace(0, 1, len(layer.running_mean))
            layer.running_mean.sub_(0.3 * ramp)
            layer.running_var = layer.running_var * (1.5 - ramp)  # a new tensor, and not in place
        elif isinstance(layer, nn.Conv2d):
            layer.weight.data.mul_(1.1)


@torch.no_grad()
def logits_of(module, pixels):
    output = module.eval()(pixels)
    return getattr(output, "logits", output)


@pytest.mark.parametrize("kind", MODULES)
def test_changed_statistics_and_weights_survive_saving_and_every_export(tmp_path, kind):
    torch.manual_seed(0)
    make, library = MODULES[kind]
    original = make(tmp_path / "original").eval()
    pixels = torch.randn(3, 3, 32, 32)
    changed = copy.deepcopy(original)
    change_statistics_and_weights(changed)
    expected = logits_of(changed, pixels)
    assert (expected - logits_of(original, pixels)).abs().max() > 0.01

    model = audoformer.load(original, **PIXELS)
    assert model.origin.library == library
    record(model.backbone)  # as a run does, before it changes anything
    change_statistics_and_weights(model.backbone)
    run = tmp_path / "run"
    run.mkdir()
    for name, content in model_files(model, {}).items():
        (run / name).write_bytes(content)
    assert_close(logits_of(audoformer.load(run), pixels), expected)

    audoformer.export(run, tmp_path / "back.pth")
    audoformer.export(run, tmp_path / "back.safetensors")
    for state in (torch.load(tmp_path / "back.pth"), load_file(tmp_path / "back.safetensors")):
        module = copy.deepcopy(original)
        module.load_state_dict(state)
        assert_close(logits_of(module, pixels), expected)

    folder = tmp_path / "back"
    audoformer.export(run, folder)
    if library == "timm":
        module = timm.create_model(f"local-dir:{folder}", pretrained=True)
    elif library == "transformers":
        module = transformers.AutoModelForImageClassification.from_pretrained(folder)
    else:
        module = copy.deepcopy(original)
        module.load_state_dict(load_file(folder / "model.safetensors"))
    assert_close(logits_of(module, pixels), expected)

    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    audoformer.export(run, tmp_path / "back.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "back.onnx")
    assert_close(torch.from_numpy(session.run(None, {"images": pixels.numpy()})[0]), expected)


@pytest.mark.parametrize(
    "name", ["model.tar", "model.TAR", "model.tar.gz", "model.zip", "model.pkl", "model.tflite"]
)
def test_a_name_that_promises_another_format_is_refused(tmp_path, name):
    with pytest.raises(InputError, match=r"--out must name a folder, or .*\.pth\.tar file"):
        audoformer.export(resnet(), tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_folders_name_may_have_a_dot(tmp_path):
    audoformer.export(resnet(), tmp_path / "resnet.v1.2")
    assert (tmp_path / "resnet.v1.2/config.json").is_file()


def test_a_loaded_module_stands_for_its_run(tmp_path, source_model):
    run = shutil.copytree(source_model, tmp_path / "run")
    module = audoformer.load(run)
    with pytest.raises(InputError, match="the model's own folder"):
        audoformer.export(module, run)
    lineage = (run / "lineage.safetensors").read_bytes()
    shutil.rmtree(run)
    again = audoformer.load(nn.DataParallel(module))
    assert (again.run.name, again.run.lineage) == (str(run), lineage)


def test_adapting_a_loaded_module_is_adapting_its_run(
    tmp_path, source_model, target_images, confusing_images
):
    first = adapted(source_model, confusing_images, tmp_path / "first", epochs=0, train_blocks=None)
    for name, model in {"by path": first, "loaded": audoformer.load(first)}.items():
        summary = audoformer.adapt(model, target_images, tmp_path / name, **QUICK)
        assert summary.health["evidence"]["earlier_images"] == 37
    for file in ("model.safetensors", "config.json", "lineage.safetensors"):
        assert (tmp_path / "loaded" / file).read_bytes() == (tmp_path / "by path" / file).read_bytes(), file
