"""torchvision's classifiers: its own weights, or a state dict for one of its architectures."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from timm.data import ImageNetInfo
from torch import nn
from torchvision import models

from audoformer.data.preprocessing import Preprocessing
from audoformer.errors import InputError
from audoformer.models.architecture import Architecture
from audoformer.models.libraries.checkpoints import Checkpoint
from audoformer.models.libraries.classifier import Classifier
from audoformer.models.libraries.state_dicts import HEADLESS, MARKED_OUTPUTS, fill, match, renamed

PREFIX = "torchvision/"
# As their published weights were trained. Their auxiliary heads play no part in a prediction.
_INCEPTIONS = ("googlenet", "inception_v3")
_AS_PUBLISHED = {"transform_input": True, "aux_logits": False, "init_weights": False}
# The published DenseNets and ViTs were saved before these layers got their present names.
_RENAMES = {
    r"(denselayer\d+\.(?:norm|conv))\.([12])\.": r"\1\2.",
    r"\.mlp\.linear_1\.": ".mlp.0.",
    r"\.mlp\.linear_2\.": ".mlp.3.",
}


def build(architecture: Architecture, outputs: int) -> nn.Module:
    """With weights that are to be replaced."""
    name, arguments = architecture.name, architecture.arguments
    if name not in models.list_models(models):
        raise InputError(f"torchvision has no classifier '{name}'.")
    options = dict(_AS_PUBLISHED) if name in _INCEPTIONS else {}
    options |= {"image_size": arguments["image_size"]} if "image_size" in arguments else {}
    with torch.random.fork_rng(devices=[]):
        module: nn.Module = models.get_model(name, weights=None, num_classes=outputs, **options)
    if arguments.get("channels") == 1:
        first = _first_convolution(module)[1]
        first.in_channels, first.weight = 1, nn.Parameter(first.weight[:, :1].clone())
    return module


def from_registry(name: str, checkpoint: Checkpoint | None) -> Classifier:
    architecture = Architecture(name.removeprefix(PREFIX), {}, "torchvision")
    marked: Any = build(architecture, MARKED_OUTPUTS)
    published = models.get_model_weights(architecture.name).DEFAULT
    unsure_of_input = checkpoint is not None and architecture.name in _INCEPTIONS
    if checkpoint is None:
        state = published.get_state_dict(progress=False, weights_only=True)
        checkpoint = Checkpoint({renamed(key, _RENAMES): value for key, value in state.items()})
    matched = match(marked, checkpoint.weights, renames=_RENAMES, unused=r"^(AuxLogits|aux\d)\.")
    weights, outputs = matched.weights, matched.outputs
    if not outputs:
        raise InputError(HEADLESS)
    how = preprocessing_of(published.transforms())
    if "encoder.pos_embedding" in weights:
        how = how.at_size(math.isqrt(weights["encoder.pos_embedding"].shape[1] - 1) * marked.patch_size)
        architecture.arguments["image_size"] = how.image_size
    first = weights.get(f"{_first_convolution(marked)[0]}.weight")
    if first is not None and first.shape[1] == 1:
        architecture.arguments["channels"] = 1
    stated = checkpoint.stated
    if stated.get("interpolation") in ("nearest", "bilinear", "bicubic"):
        how = replace(how, interpolation=stated["interpolation"])
    how = how.at_shape(architecture.arguments.get("image_size") or stated.get("img_size") or how.image_size)
    if "crop_pct" in stated and how.is_square:
        how = replace(how, resize_to=max(int(how.image_size / stated["crop_pct"]), how.image_size))
    how = how.with_channels(architecture.arguments.get("channels", 3))
    doubt = (
        "The model is built with transform_input=True, as for torchvision's own weights. "
        "If it was trained without, give the module in Python."
    )
    del marked
    return Classifier(
        fill(build(architecture, outputs), weights),
        architecture,
        how.stating(stated.get("mean"), stated.get("std")),
        class_names(outputs),
        matched=matched,
        warnings=[doubt] * unsure_of_input,
    )


def usual_preprocessing(module: nn.Module) -> Preprocessing:
    """For one of its models that does not say which weights it began with."""
    weights = (
        models.Inception_V3_Weights if isinstance(module, models.Inception3) else models.ResNet18_Weights
    )
    return preprocessing_of(weights.DEFAULT.transforms())


def preprocessing_of(preset: Any) -> Preprocessing:
    """From torchvision's `ImageClassification` transform."""
    (size,), (side,) = preset.crop_size, preset.resize_size
    how: Mapping[str, Any] = {"keep_aspect": True, "interpolation": preset.interpolation.value}
    return Preprocessing(size, tuple(preset.mean), tuple(preset.std), max(side, size), **how, round_crop=True)


def class_names(outputs: int) -> list[str]:
    """ImageNet's, with their synonyms, so that one --classes file serves every library."""
    return list(map(ImageNetInfo().index_to_description, range(outputs))) if outputs == 1000 else []


def _first_convolution(module: nn.Module) -> tuple[str, nn.Conv2d]:
    return next((name, layer) for name, layer in module.named_modules() if isinstance(layer, nn.Conv2d))
