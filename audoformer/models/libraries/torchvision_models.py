"""torchvision's classifiers: loaded by name, with its weights or a user's, and saved as a state dict."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from timm.data import ImageNetInfo
from torch import Tensor, nn
from torchvision import models

from audoformer.data.preprocessing import Preprocessing
from audoformer.errors import InputError
from audoformer.models.architecture import Architecture
from audoformer.models.libraries import state_dicts
from audoformer.models.libraries.classifier import Classifier
from audoformer.models.libraries.original_form import save_state_dict_and_classes
from audoformer.models.libraries.training_settings import TrainingSettings
from audoformer.models.network import AudoFormer
from audoformer.models.origin import Origin

PREFIX = "torchvision/"
_INCEPTIONS = ("googlenet", "inception_v3")
# As their published weights were trained, less the auxiliary heads, which play no part in a prediction.
_INCEPTION_OPTIONS = {"transform_input": True, "aux_logits": False, "init_weights": False}
_AUXILIARY_HEADS = re.compile(r"^(AuxLogits|aux\d)\.")
# The published DenseNets and ViTs were saved before these layers got their present names.
_RENAMES = {
    r"(denselayer\d+\.(?:norm|conv))\.([12])\.": r"\1\2.",
    r"\.mlp\.linear_1\.": ".mlp.0.",
    r"\.mlp\.linear_2\.": ".mlp.3.",
}


def load(name: str, weights: Mapping[str, Tensor] | None, settings: TrainingSettings) -> Classifier:
    """Load `torchvision/NAME`, with a checkpoint's `weights` or else with the published ones."""
    name = name.removeprefix(PREFIX)
    template: Any = build(Architecture(name, {}, "torchvision"), state_dicts.TEMPLATE_OUTPUTS)
    published = models.get_model_weights(name).DEFAULT
    warnings = []
    if weights is None:
        downloaded = published.get_state_dict(progress=False, weights_only=True)
        weights = {state_dicts.renamed(key, _RENAMES): weight for key, weight in downloaded.items()}
    elif name in _INCEPTIONS:
        warnings.append(
            "The model is built with transform_input=True, as for torchvision's own weights. "
            "If it was trained without, give the module in Python."
        )

    keys = state_dicts.match_keys(template, weights, renames=_RENAMES, ignored=_AUXILIARY_HEADS)
    state = state_dicts.under_model_names(template, weights, keys)
    outputs = state_dicts.count_outputs(template.state_dict(), state)
    if outputs == 0:
        raise InputError(state_dicts.HEADLESS)
    warnings += state_dicts.head_warnings(template, keys)
    architecture = Architecture(name, _arguments_from_shapes(template, state), "torchvision")
    del template  # before the real model takes as much memory again

    classifier = Classifier(
        state_dicts.fill(build(architecture, outputs), state),
        architecture,
        _as_trained(_preprocessing_of(published), architecture.arguments, settings),
        Origin("torchvision"),
        names=imagenet_names() if outputs == 1000 else [],
        warnings=warnings,
    )
    state_dicts.remember_keys(classifier, weights, keys)
    return classifier


def save(model: AudoFormer, folder: Path) -> None:
    """torchvision has no format of its own for a folder."""
    save_state_dict_and_classes(model, folder)


def build(architecture: Architecture, outputs: int) -> nn.Module:
    """The model with placeholder weights, for `state_dicts.fill` to replace."""
    name = architecture.name
    if name not in models.list_models(models):
        raise InputError(f"torchvision has no classifier '{name}'.")
    options = dict(_INCEPTION_OPTIONS) if name in _INCEPTIONS else {}
    if "image_size" in architecture.arguments:
        options["image_size"] = architecture.arguments["image_size"]
    with torch.random.fork_rng(devices=[]):
        module: nn.Module = models.get_model(name, weights=None, num_classes=outputs, **options)
    if architecture.arguments.get("channels") == 1:
        _, convolution = _first_convolution(module)
        convolution.in_channels = 1
        convolution.weight = nn.Parameter(convolution.weight[:, :1].clone())
    return module


def usual_preprocessing(module: nn.Module) -> Preprocessing:
    """A guess for a live torchvision model, which does not say what weights it began with."""
    if isinstance(module, models.Inception3):
        return _preprocessing_of(models.Inception_V3_Weights.DEFAULT)
    return _preprocessing_of(models.ResNet18_Weights.DEFAULT)


def imagenet_names() -> list[str]:
    """ImageNet's classes with their synonyms, as timm has them, so that one --classes file serves both."""
    return list(ImageNetInfo().label_descriptions())


def _preprocessing_of(published: Any) -> Preprocessing:
    """The evaluation transform of a member of one of torchvision's weight enums."""
    transform = published.transforms()
    size = transform.crop_size[0]
    return Preprocessing(
        size,
        tuple(transform.mean),
        tuple(transform.std),
        resize_to=max(transform.resize_size[0], size),
        keep_aspect=True,
        interpolation=transform.interpolation.value,
        round_crop=True,
    )


def _as_trained(
    preprocessing: Preprocessing, arguments: Mapping[str, Any], settings: TrainingSettings
) -> Preprocessing:
    """Correct the published preprocessing by what the weights and the training settings show."""
    if settings.interpolation in ("nearest", "bilinear", "bicubic"):
        preprocessing = replace(preprocessing, interpolation=settings.interpolation)
    size = arguments.get("image_size") or settings.image_size or preprocessing.image_size
    preprocessing = preprocessing.at_shape(size)
    if settings.crop_pct and preprocessing.is_square:
        side = preprocessing.image_size
        preprocessing = replace(preprocessing, resize_to=max(int(side / settings.crop_pct), side))
    return preprocessing.with_channels(arguments.get("channels", 3)).stating(settings.mean, settings.std)


def _arguments_from_shapes(template: Any, state: Mapping[str, Tensor]) -> dict[str, Any]:
    """What the weights show: a ViT's input size, and a single input channel."""
    arguments = {}
    if "encoder.pos_embedding" in state:
        patches = state["encoder.pos_embedding"].shape[1] - 1
        arguments["image_size"] = math.isqrt(patches) * template.patch_size
    first_name, _ = _first_convolution(template)
    first_weight = state.get(f"{first_name}.weight")
    if first_weight is not None and first_weight.shape[1] == 1:
        arguments["channels"] = 1
    return arguments


def _first_convolution(module: nn.Module) -> tuple[str, nn.Conv2d]:
    return next((name, layer) for name, layer in module.named_modules() if isinstance(layer, nn.Conv2d))
