"""Tiny random backbones and generated images."""

import csv
import json
from types import SimpleNamespace

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from audoformer.core.outputs import Outputs
from audoformer.data.image_set import open_images
from audoformer.data.single_image import SingleImageReader, reduced_side_for
from audoformer.reporting import Reporter
from audoformer.runs.opening import open_encoder, with_new_heads
from audoformer.settings import resolve
from audoformer.training.methods.audoformer import AudoFormerMethod
from audoformer.training.methods.banks import as_bank_rows
from audoformer.training.methods.base import Step

COLOURS = {"back_pack": (200, 60, 60), "bike": (60, 200, 60), "mug": (60, 60, 200)}
CLASSES = sorted(COLOURS)
TINY = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 3, "num_heads": 2}
QUICK = {"device": "cpu", "precision": "fp32", "batch_size": 16, "quiet": True}


def square_of(file, how):
    read = SingleImageReader([how], reduced_side=reduced_side_for([how]))
    buffer = np.zeros(read.buffer_bytes, np.uint8)
    assert read(file, buffer).problem is None
    return read.resized_images_in(buffer)[0]


def write_backbone(folder, name="vit_tiny_patch16_224", **arguments):
    """A timm model folder with random weights, none of them zero or negligible."""
    arguments = TINY | arguments
    folder.mkdir(parents=True)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        state = timm.create_model(name, num_classes=0, **arguments).state_dict()
        save_file({k: v + 0.05 * torch.randn_like(v) for k, v in state.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"architecture": name, "model_args": arguments}))
    return folder


def tiny_model(backbone, classes=CLASSES, **settings):
    encoder, resolved = open_encoder({"backbone": str(backbone), "image_size": 32} | settings)
    return with_new_heads(encoder, classes, resolved)


def image_set(folder):
    return open_images(folder, CLASSES, False, Reporter(quiet=True))


def write_images(root, counts=(12, 12, 12), seed=0, haze=0.0, tint=0.0):
    """Class folders of noisy coloured pictures; `haze` washes them out, as a domain shift."""
    random = np.random.default_rng(seed)
    for (name, colour), count in zip(COLOURS.items(), counts, strict=True):
        for number in range(count):
            blotches = np.kron(random.normal(random.normal(0, tint, 3), 30, (5, 6, 3)), np.ones((8, 8, 1)))
            pixels = (1 - haze) * (np.array(colour) + blotches) + haze * np.array([230, 200, 120])
            (root / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / name / f"{name}_{number}.jpg")
    return root


def at_angles(*degrees):
    radians = torch.tensor(degrees).deg2rad()
    return torch.stack([radians.cos(), radians.sin()], dim=1)


def outputs_of(features, logits, aux_features=None, aux_logits=None):
    """The features stand in for the tokens, and the main space for an auxiliary one that is left out."""
    auxiliary = (features, logits) if aux_features is None else (aux_features, aux_logits)
    return Outputs(features, logits, *auxiliary, features)


def step_on(outputs, indices=None, progress=0.0, bank=None, forward=None, pixels=None):
    indices = torch.arange(len(outputs.logits)) if indices is None else torch.tensor(indices)
    bank = as_bank_rows(outputs) if bank is None else bank
    return Step(forward or (lambda: outputs), pixels, indices, bank, 0, progress)


def started(method, model=None, **chosen):
    """As the loop would start it."""
    method.model, method.device = model, torch.device("cpu")
    method.settings = SimpleNamespace(**vars(resolve(chosen)) | getattr(method, "own_settings", {}) | chosen)
    method.start()
    return method


def default_method(model, count, device, method=None):
    """With the labels that an `Adapter` would give it."""
    method, classes = method or AudoFormerMethod(), len(model.classes)
    method.targets = torch.eye(classes)[torch.arange(count) % classes].to(device)
    method.class_prior = torch.full((classes,), 1 / classes, device=device)
    return method


def weights(run):
    return load_file(run / "model.safetensors")


def logged(run, event="step"):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["event"] == event]


def predictions(file):
    with file.open(encoding="utf-8", newline="") as rows:
        return list(csv.DictReader(rows))


def assert_same_training(run, other, terms=("loss",), tolerance=1e-4):
    """The two runs logged the same losses and ended on the same weights, up to rounding."""
    curves = [[[line[term] for term in terms] for line in logged(folder)] for folder in (run, other)]
    assert curves[0]
    torch.testing.assert_close(*map(torch.tensor, curves), rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(weights(run), weights(other), rtol=tolerance, atol=tolerance)
