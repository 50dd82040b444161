"""Writes the stored runs of the current format: `python -m tests.stored.write`. Run it once for a version."""

import contextlib
import json
import shutil
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import timm
import torch
import transformers
from safetensors.torch import save_file

import audoformer
from audoformer.runs.migrations import FORMAT_VERSION
from audoformer.training.trainer import Trainer
from tests.support import CLASSES, QUICK, TINY, weights, write_backbone, write_images


def shrink(run):
    """The ADM's convolutions are 8 MB. With a few rows repeated, they compress to nothing."""
    state = weights(run)
    for name, weight in state.items():
        if name.startswith("adm.") and weight.ndim > 1:
            state[name] = weight[torch.arange(len(weight)) % 2].clone()
    save_file(state, run / "model.safetensors")


def write_runs():
    write_backbone(Path("vit"), depth=2)
    write_images(Path("labelled"), (8, 8, 8))
    write_images(Path("photos"), (6, 6, 6), seed=1, haze=0.6)
    Path("config.yaml").write_text("epochs: 3\ntrain_blocks: 1\nalpha: 0.2\nflip: false\n")
    Path("classes.txt").write_text("0: back_pack\n1: bike\n2: mug\n4: mug\n")
    settings = QUICK | {"config": "config.yaml"}
    audoformer.train_source("labelled", "source", backbone="./vit", image_size=32, **settings)
    shrink(Path("source"))
    audoformer.adapt("source", "photos", "adapted", **settings)

    step = Trainer.step

    def stop_in_the_second_epoch(trainer, batch):
        if trainer.optimiser.steps == trainer.steps_per_epoch + 1:
            raise KeyboardInterrupt
        return step(trainer, batch)

    with mock.patch.object(Trainer, "step", stop_in_the_second_epoch), contextlib.suppress(KeyboardInterrupt):
        audoformer.adapt("source", "photos", "interrupted", **settings)

    torch.manual_seed(0)
    module = timm.create_model("vit_tiny_patch16_224", num_classes=5, **TINY | {"depth": 2})
    audoformer.adapt(module, "photos", "from-timm", classes="classes.txt", **settings)
    convolutions = torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, 3, 2),
        torch.nn.ReLU(),
        torch.nn.AdaptiveAvgPool2d(2),
        torch.nn.Flatten(),
        torch.nn.Linear(16, 3),
    )
    shape = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1], "num_labels": 3}
    others = {
        "from-a-module": convolutions,
        "from-transformers": transformers.ResNetForImageClassification(transformers.ResNetConfig(**shape)),
        "from-a-timm-resnet": timm.create_model(
            "test_resnet", num_classes=3, channels=(4, 4, 4, 4), stem_width=4
        ),
    }
    Path("names.txt").write_text("".join(f"{at}: {name}\n" for at, name in enumerate(CLASSES)))
    for name, module in others.items():
        audoformer.adapt(
            module, "photos", name, classes="names.txt", image_size=32, unknown="module" in name, **settings
        )
    shutil.rmtree("vit")  # a run has to open without its backbone's files
    shutil.rmtree("labelled")

    expected = {
        run: [row[1:] for row in audoformer.predict(run, "photos", **QUICK)]
        for run in ("source", "adapted", "from-timm", *others)
    }
    assert {label for label, _ in expected["adapted"]} == set(CLASSES)
    Path("expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    file = Path(__file__).resolve().with_name(f"version_{FORMAT_VERSION}.tar.xz")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        write_runs()
        with tarfile.open(file, "x:xz", preset=9) as archive:
            archive.add(".")
