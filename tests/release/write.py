"""Runs inside the release, with its `audoformer` and its `tests`, and fills the working directory."""

import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import timm
import torch
import transformers
from audoformer.training.phases import Phases
from cases import CASES, QUICK
from PIL import Image
from safetensors.torch import save_file

import audoformer
from audoformer.training.checkpoints import Occasion
from tests.model.test_other_libraries import by_us, save_transformers, timm_model
from tests.support import CLASSES, TINY, write_backbone, write_images


def opened(folder):
    return [Image.open(file) for file in sorted(Path(folder).glob("*/*"))]


def fit_heads(module, pixels):
    """A random classifier becomes one that knows the three classes, as a published one would."""
    heads = [layer for layer in module.modules() if getattr(layer, "out_features", 0) == len(CLASSES)]

    def fit(head, inputs):
        centre = inputs[0].mean(dim=0)
        means = (inputs[0] - centre).unflatten(0, (len(CLASSES), -1)).mean(dim=1)
        head.weight.copy_(4 * means / means.square().sum(dim=1).mean())
        head.bias.copy_(-head.weight @ centre)

    for head in heads:
        head.register_forward_pre_hook(fit)
    with torch.no_grad():
        module(pixels)


def write_inputs():
    write_backbone(Path("vit"), depth=2)
    write_images(Path("labelled"), (8, 8, 8))
    write_images(Path("photos"), (8, 8, 8), seed=1, haze=0.3, tint=40)

    def pixels_for(folder):
        return torch.stack(list(map(audoformer.load(folder).preprocess, opened("labelled"))))

    for family in ("vit", "teacher", "registers"):
        folder = save_transformers(Path(f"transformers-{family}"), family)
        module = transformers.AutoModelForImageClassification.from_pretrained(folder)
        fit_heads(module, pixels_for(folder))
        module.save_pretrained(folder)
    module, folder = timm_model("distilled"), Path("timm-distilled")
    saving = {"model_config": {"label_names": CLASSES}, "model_args": TINY, "safe_serialization": True}
    timm.models._hub.save_for_hf(module, folder, **saving)
    fit_heads(module, pixels_for(folder))
    timm.models._hub.save_for_hf(module, folder, **saving)


def write_run(name, case):
    """The finished run, and a copy of its folder as a kill at `case.stop` would have left it."""
    save = Phases._save

    def save_once(phases, phase, loop, _):
        if (phase, loop.optimiser.steps) == case.stop:
            save(phases, phase, loop, Occasion.NOW)
            shutil.copytree(f"runs/{name}", f"interrupted/{name}")

    with mock.patch.object(Phases, "_save", save_once):
        case.run(f"runs/{name}")


if __name__ == "__main__":
    assert Path(audoformer.__file__).is_relative_to(Path("release").resolve())
    # An editable install would hand the release today's C++ build, whose calls have another layout.
    sys.modules["audoformer_kernels._cpu_kernels"] = None
    write_inputs()
    for name, case in CASES.items():
        write_run(name, case)
    save_file({name: by_us(f"runs/{name}", opened("photos")) for name in CASES}, "logits.safetensors")
    rows = {name: audoformer.predict(f"runs/{name}", "photos", **QUICK) for name in CASES}
    for name in ("transformers-vit", "timm-distilled"):
        audoformer.export(f"runs/{name}", f"exports/{name}")
    Path("predictions.json").write_text(json.dumps(rows))
