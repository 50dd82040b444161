"""Open whatever `--model` names: a run folder, or a classifier from `transformers` or timm."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm

from audoformer.data.class_files import read_class_names
from audoformer.encoders import hugging_face, timm_format, transformers_format
from audoformer.encoders.foreign import Classifier
from audoformer.encoders.model_files import ModelFiles, loading, names_files, read_state_dict
from audoformer.errors import InputError
from audoformer.model.network import AudoFormer
from audoformer.runs.storage import CONFIG, holds_our_model, load_model, resize_model
from audoformer.settings import INHERITED, Settings, resolve


def open_model(model: Any, chosen: Mapping[str, Any]) -> tuple[AudoFormer, Settings]:
    """The model, at the chosen size and with the chosen classes, and the settings with what it hands down."""
    folder = model_folder(model)
    if folder is not None and holds_our_model(folder):
        network, trained_with = load_model(folder)
        settings = resolve(chosen, {name: trained_with[name] for name in INHERITED if name in trained_with})
        if settings.backbone != trained_with.get("backbone", settings.backbone):
            raise InputError(
                f"The model's backbone is {trained_with['backbone']}, and --backbone cannot change it."
            )
        resize_model(network, settings.image_size)
    else:
        settings = resolve(chosen)
        named = isinstance(model, str | os.PathLike)
        with loading(f"the model '{model}'" if named else "the model"):
            classifier = _classifier(str(model) if named else model, chosen.get("backbone"))
            network = classifier.as_model(settings.attention_decay, chosen.get("image_size"), settings.seed)
        backbone = chosen.get("backbone", classifier.architecture.name)
        settings = replace(settings, backbone=backbone, image_size=network.preprocessing.image_size)
    if settings.classes is not None:
        network.keep_classes(read_class_names(settings.classes, network.classes))
    return network, settings


def model_folder(model: Any) -> Path | None:
    """The folder that holds the model, if it is in one. That of a `run` is its adapted stage."""
    if not isinstance(model, str | os.PathLike) or not (root := Path(model).expanduser()).is_dir():
        return None
    for folder in (root, root / "adapted"):
        if (folder / CONFIG).is_file():
            return folder
    hint = f" Did you mean {root / 'source'}?" if (root / "source" / CONFIG).is_file() else ""
    raise InputError(f"{model} holds no model: it has no {CONFIG}.{hint}")


def _classifier(model: Any, backbone: str | None) -> Classifier:
    is_file = isinstance(model, str) and Path(model).expanduser().is_file()
    weights = None
    if is_file or isinstance(model, Mapping):
        weights = read_state_dict(Path(model).expanduser()) if is_file else model
        if backbone is None:
            raise InputError(
                "a state dict needs its architecture, such as --backbone vit_base_patch16_224. "
                "If it has a config.json beside it, give their folder."
            )
    elif backbone is not None:
        raise InputError("it brings its own architecture, and --backbone cannot change it.")
    elif not isinstance(model, str):
        return timm_format.from_module(model)
    name = backbone or model
    if not names_files(name):
        if weights is None and not timm.is_model(name):
            raise InputError("there is no such folder, file or timm model.")
        _require_library(weights, "timm")
        return timm_format.from_registry(name, weights)
    files = ModelFiles(name)
    config = files.config()
    _require_library(weights, "timm" if "architecture" in config else "transformers")
    if "architecture" in config:
        timm_format.architecture_of(config)  # so that a ResNet is refused before it is downloaded
        return timm_format.from_files(config, weights or files.weights())
    hugging_face.architecture_of(config)
    return transformers_format.from_files(
        config, files.json("preprocessor_config.json") or {}, weights or files.weights()
    )


def _require_library(weights: Mapping[str, Any] | None, backbones: str) -> None:
    marks = {"timm": "pos_embed", "transformers": "embeddings.position_embeddings"}
    for library, mark in marks.items():
        if library != backbones and any(key.endswith(mark) for key in weights or ()):
            raise InputError(f"its weights are from {library}, and --backbone names a {backbones} model.")
