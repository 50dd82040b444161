"""Find the library that a model belongs to, and have that library load it or save it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor

from audoformer.errors import InputError, some_of
from audoformer.models.architecture import Library
from audoformer.models.libraries import (
    checkpoints,
    live_modules,
    other_formats,
    timm_models,
    torchvision_models,
)
from audoformer.models.libraries.classifier import Classifier
from audoformer.models.libraries.joining import exportable_origin
from audoformer.models.libraries.model_files import ADAPTER_CONFIG, ModelFiles, is_folder_or_hub_name
from audoformer.models.libraries.training_settings import TrainingSettings, entries_as_text, training_settings
from audoformer.models.network import AudoFormer
from audoformer.settings import numbers

_RESCALES_LOGITS = re.compile(r"(\w+\.)?(T|(log_)?temp(erature)?|logit_\w+|log_prior)")
# What each library calls a ViT's position embeddings, which shows whose weights a state dict holds.
_POSITION_KEYS = {"timm": "pos_embed", "transformers": "embeddings.position_embeddings"}


def open_classifier(
    model: Any, backbone: str | None, chosen: Mapping[str, Any], text_device: torch.device | None = None
) -> Classifier:
    """Load a name, a folder, a checkpoint, a state dict or a live module.

    Args:
        backbone: the architecture of a checkpoint or a state dict.
        chosen: the user's settings, which may give the image size, the mean and the std.
        text_device: where a vision-language model's text tower runs, to make a head from the chosen classes.
            Without one, such a model gets no head.
    """
    mean = numbers(chosen.get("mean"))
    std = numbers(chosen.get("std"))
    image_size = chosen.get("image_size")
    is_name = isinstance(model, str | os.PathLike)
    if isinstance(model, Mapping):
        classifier = _from_checkpoint(model, "the dict", backbone, image_size)
    elif is_name and Path(model).expanduser().is_file():
        file = Path(model).expanduser()
        classifier = _from_checkpoint(checkpoints.read_checkpoint(file), file.name, backbone, image_size)
    elif backbone is not None:
        raise InputError("it brings its own architecture, and --backbone cannot change it.")
    elif is_name:
        classifier = _from_name(str(model), chosen, text_device)
    else:
        classifier = live_modules.load(model, image_size, channels=len(mean) if mean else None)
    classifier.preprocessing = classifier.preprocessing.stating(mean, std)
    return classifier


def save_folder(model: AudoFormer, folder: Path) -> None:
    """Write the model as the files of the library that it came from."""
    library = exportable_origin(model).library
    if library == "timm":
        timm_models.save(model, folder)
    elif library == "transformers":
        from audoformer.models.libraries import transformers_models  # importing it takes seconds

        transformers_models.save(model, folder)
    elif library == "torchvision":
        torchvision_models.save(model, folder)
    else:
        live_modules.save(model, folder)


def _from_name(name: str, chosen: Mapping[str, Any], text_device: torch.device | None) -> Classifier:
    library, source = _locate(name)
    if library == "timm" and isinstance(source, str):
        if not timm.is_model(source) or source.endswith(checkpoints.SUFFIXES):
            raise InputError("there is no such folder, file or timm model.")
    elif library == "transformers" and isinstance(source, ModelFiles) and text_device is not None:
        from audoformer.models.libraries import vision_language

        if vision_language.takes_class_names(source):
            return vision_language.load(source, chosen.get("classes"), chosen.get("prompt"), text_device)
    return _load(library, source, None, TrainingSettings(), chosen.get("image_size"))


def _from_checkpoint(checkpoint: Any, name: str, backbone: str | None, image_size: int | None) -> Classifier:
    path = checkpoints.find_state_dict(checkpoint, name)
    settings = training_settings(checkpoint, path)
    if backbone is None:
        hint = "If it has a config.json beside it, give their folder."
        if settings.architecture:
            hint = f"This one says that it is a {settings.architecture}."
        raise InputError(
            "a state dict needs its architecture, such as --backbone vit_base_patch16_224 or "
            f"torchvision/resnet50. {hint}"
        )
    library, source = _locate(backbone)

    warnings = []
    averaged_path = checkpoints.find_timm_average(checkpoint, path) if library == "timm" else None
    if averaged_path:
        path = averaged_path
        warnings.append(
            "The checkpoint has averaged (EMA) weights too. Those are used, as timm would use them."
        )
    elif checkpoints.has_average(checkpoint, path):
        warnings.append("The checkpoint has averaged (EMA) weights too, which are not used.")
    weights = checkpoints.state_dict_at(checkpoint, path)
    _require_weights_of(library, weights)

    classifier = _load(library, source, weights, settings, image_size)
    classifier.origin.checkpoint = {"path": path, "entries": entries_as_text(checkpoint)}
    classifier.saved_names = settings.class_names
    classifier.guessed_preprocessing |= settings.has_unusable_normalisation
    classifier.warnings += warnings + _checkpoint_warnings(classifier, backbone, weights, settings)
    return classifier


def _locate(name: str) -> tuple[Library, ModelFiles | str]:
    """The library that a name belongs to, and either the model's files or its name in the registry."""
    if not is_folder_or_hub_name(name):
        if name.startswith(torchvision_models.PREFIX):
            return "torchvision", name
        if "@" not in name or not timm.is_model(name.partition("@")[0]):
            return "timm", name
        name = timm_models.hub_name(name)
    files = ModelFiles(name)
    config = files.json("config.json") or {}
    has_adapter = files.find(ADAPTER_CONFIG) is not None
    if "architecture" in config and "model_type" not in config:
        if has_adapter:
            raise InputError("it has a PEFT adapter beside a timm model. In Python, give the PEFT model.")
        return "timm", files
    if not config and not has_adapter:
        other_formats.refuse_folder(files)
        raise InputError("it has no config.json. Check the spelling.")
    return "transformers", files


def _load(
    library: Library,
    source: ModelFiles | str,
    weights: Mapping[str, Tensor] | None,
    settings: TrainingSettings,
    image_size: int | None,
) -> Classifier:
    """Without `weights`, the library loads the published ones."""
    if library == "timm":
        return timm_models.load(source, weights, settings, image_size)
    if isinstance(source, str):
        return torchvision_models.load(source, weights, settings)
    from audoformer.models.libraries import transformers_models

    return transformers_models.load(source, weights, settings)


def _require_weights_of(library: Library, weights: Mapping[str, Tensor]) -> None:
    if library not in _POSITION_KEYS:
        return
    for other, position_key in _POSITION_KEYS.items():
        if other != library and any(key.endswith(position_key) for key in weights):
            raise InputError(f"its weights are from {other}, and --backbone names a {library} model.")


def _checkpoint_warnings(
    classifier: Classifier, backbone: str, weights: Mapping[str, Tensor], settings: TrainingSettings
) -> list[str]:
    warnings = []
    if settings.is_multi_label:
        warnings.append("The model was trained as multi-label, and is read as giving one class.")
    architecture = classifier.architecture
    trained_as = settings.architecture.partition(".")[0]
    if architecture.library == "timm" and timm.is_model(trained_as) and trained_as != architecture.name:
        warnings.append(f"The checkpoint says that it is a {trained_as}, and is read as a {backbone}.")
    rescaling = [key for key in weights if _RESCALES_LOGITS.fullmatch(key)]
    if rescaling:
        warnings.append(
            f"The checkpoint's {some_of(rescaling)} is not used, since a state dict does not show how. "
            "If it changes the logits, give the module in Python."
        )
    return warnings
