"""Hand whatever names a model to the library that it belongs to."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm

from audoformer.errors import InputError, some_of
from audoformer.models.libraries import live_modules, timm_models, torchvision_models
from audoformer.models.libraries.checkpoints import Checkpoint, as_checkpoint, read_checkpoint, stated_names
from audoformer.models.libraries.classifier import Classifier
from audoformer.models.libraries.model_files import ADAPTER_CONFIG, ModelFiles, names_files
from audoformer.settings import numbers

_FILES = (".pt", ".pth", ".ckpt", ".bin", ".tar", ".safetensors")
_RESCALES_LOGITS = re.compile(r"(\w+\.)?(T|(log_)?temp(erature)?|logit_\w+|log_prior)")


def open_classifier(
    model: Any, backbone: str | None, chosen: Mapping[str, Any], zero_shot: bool = False
) -> Classifier:
    """`backbone` is a state dict's architecture, and `chosen` may state the size, the mean and the std.

    With `zero_shot`, a vision-language model gets a head from the chosen classes and prompt.
    """
    mean, std, image_size = numbers(chosen.get("mean")), numbers(chosen.get("std")), chosen.get("image_size")
    named = isinstance(model, str | os.PathLike)
    if isinstance(model, Mapping) or (named and Path(model).expanduser().is_file()):
        checkpoint = read_checkpoint(Path(model).expanduser()) if named else as_checkpoint(model, "the dict")
        classifier = _from_checkpoint(checkpoint, backbone, image_size)
    elif backbone is not None:
        raise InputError("it brings its own architecture, and --backbone cannot change it.")
    elif named:
        classifier = _named(str(model), None, image_size, chosen if zero_shot else None)
    else:
        classifier = live_modules.from_module(model, image_size, len(mean) if mean else None)
        attributes = vars(model) | {"hparams": vars(model).get("_hparams"), "config": None}  # Lightning's
        classifier = replace(classifier, stated_names=stated_names(attributes))
    return replace(classifier, preprocessing=classifier.preprocessing.stating(mean, std))


def _from_checkpoint(checkpoint: Checkpoint, backbone: str | None, image_size: int | None) -> Classifier:
    stated = checkpoint.stated
    if backbone is None:
        raise InputError(
            "a state dict needs its architecture, such as --backbone vit_base_patch16_224 or "
            "torchvision/resnet50. "
            + (
                f"This one says that it is a {stated['arch']}."
                if "arch" in stated
                else "If it has a config.json beside it, give their folder."
            )
        )
    classifier = _named(backbone, checkpoint, image_size)
    trained_as = stated.get("arch", "").partition(".")[0]
    reads_average = checkpoint.averaged and classifier.architecture.library == "timm"
    layout = {"path": checkpoint.averaged_path if reads_average else checkpoint.path}
    rescaling = [key for key in checkpoint.weights if _RESCALES_LOGITS.fullmatch(key)]
    doubts = {
        "The model was trained as multi-label, and is read as giving one class.": stated["multi_label"],
        "The checkpoint has averaged (EMA) weights too, which are not used.": (
            not reads_average if checkpoint.averaged else stated["other_average"]
        ),
        "The head has layers before its linear one, which a state dict does not show. They are taken for "
        "dropout; if they are not, give the module in Python.": classifier.matched
        and classifier.matched.head_position > 1,
        f"The checkpoint says that it is a {trained_as}, and is read as a {backbone}.": (
            classifier.architecture.library == "timm"
            and timm.is_model(trained_as)
            and trained_as != classifier.architecture.name
        ),
        f"The checkpoint's {some_of(rescaling)} is not used, since a state dict does not show how. "
        "If it changes the logits, give the module in Python.": rescaling,
    }
    return replace(
        classifier,
        origin=classifier.origin | {"checkpoint": layout | {"entries": checkpoint.entries}},
        guessed_pixels=classifier.guessed_pixels or bool(stated["unread"]),
        stated_names=stated["names"],
        warnings=classifier.warnings + [doubt for doubt, applies in doubts.items() if applies],
    )


def _named(
    name: str,
    checkpoint: Checkpoint | None,
    image_size: int | None,
    zero_shot: Mapping[str, Any] | None = None,
) -> Classifier:
    if "@" in name and not names_files(name) and timm.is_model(name.partition("@")[0]):
        name = timm_models.hub_name(name)
    if not names_files(name):
        if name.startswith(torchvision_models.PREFIX):
            return torchvision_models.from_registry(name, checkpoint)
        if checkpoint is None and (not timm.is_model(name) or name.endswith(_FILES)):
            raise InputError("there is no such folder, file or timm model.")
        _require_library(checkpoint, "timm")
        return timm_models.from_registry(name, checkpoint, image_size)
    files = ModelFiles(name)
    config = files.json("config.json") or {}
    if "architecture" in config and "model_type" not in config:
        if files.find(ADAPTER_CONFIG):
            raise InputError("it has a PEFT adapter beside a timm model. In Python, give the PEFT model.")
        _require_library(checkpoint, "timm")
        return timm_models.from_files(files, config, checkpoint)
    if not (config or files.find(ADAPTER_CONFIG)):
        raise InputError("it has no config.json. Check the spelling.")
    _require_library(checkpoint, "transformers")
    from audoformer.models.libraries import transformers_models, vision_language  # which take seconds

    if zero_shot is not None and vision_language.takes_class_names(config) and not files.find(ADAPTER_CONFIG):
        return vision_language.from_class_names(files, zero_shot.get("classes"), zero_shot.get("prompt"))
    return transformers_models.from_files(files, checkpoint)


def _require_library(checkpoint: Checkpoint | None, backbones: str) -> None:
    marks = {"timm": "pos_embed", "transformers": "embeddings.position_embeddings"}
    for library, mark in marks.items():
        if library != backbones and checkpoint and any(key.endswith(mark) for key in checkpoint.weights):
            raise InputError(f"its weights are from {library}, and --backbone names a {backbones} model.")
