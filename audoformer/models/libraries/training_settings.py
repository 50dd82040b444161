"""Read the settings that a training script saved beside its weights: the size, the mean, the classes."""

import ast
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from audoformer.data import label_maps
from audoformer.data.classes import MAX_CLASSES
from audoformer.errors import InputError
from audoformer.models.libraries.checkpoints import holds_tensors, levels_along
from audoformer.settings import checked, numbers

# The entries that hold a script's own flags. Where they disagree, the last one wins.
_FLAG_SECTIONS = ("pretrained_cfg", "hyper_parameters", "args")
# The entries that may hold settings at any depth.
_SECTIONS = (
    *_FLAG_SECTIONS,
    *("hparams", "datamodule_hyper_parameters", "config", "cfg", "opt", "meta", "transform"),
)
_SIZE_KEYS = ("val_crop_size", "img_size", "image_size", "input_size")
_NORMALISATION_PREFIXES = ("", "image_", "img_", "norm_", "normalize_")
_LONGEST_ENTRY = 2**20  # characters


@dataclass
class TrainingSettings:
    """What a checkpoint says about its model. A field is empty where it says nothing."""

    architecture: str = ""
    model_arguments: dict[str, Any] = field(default_factory=dict)
    global_pool: str | None = None
    image_size: int | list[int] | None = None
    """A side, or the height and the width of a rectangle."""
    crop_pct: float | None = None
    crop_mode: str | None = None
    interpolation: str | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    has_unusable_normalisation: bool = False
    """Whether it has a mean or a std that is not for pixels from 0 to 1."""
    is_multi_label: bool = False
    class_names: list[tuple[str, list[str]]] = field(default_factory=list)


def training_settings(checkpoint: Mapping[str, Any], path: Sequence[str]) -> TrainingSettings:
    """The settings at any level from the checkpoint's top down to its state dict at `path`."""
    entries: dict[str, Any] = {}
    for level in reversed(levels_along(checkpoint, path)):
        entries.update(level)
    flags = _flags(entries)

    def flag(key: str, kind: type) -> Any:
        value = flags.get(key)
        return value if isinstance(value, kind) and value else None

    tasks = [str(flags.get(key)) for key in ("task", "problem_type")]
    settings = TrainingSettings(
        architecture=flag("arch", str) or "",
        model_arguments=flag("model_kwargs", dict) or {},
        global_pool=flag("gp", str),
        image_size=_image_size(flags),
        crop_pct=flag("crop_pct", float),
        crop_mode=flag("crop_mode", str),
        interpolation=flag("interpolation", str),
        is_multi_label=any(re.match(r"multi[-_]?label", task) for task in tasks),
        class_names=saved_class_names(entries),
    )
    resize_size = flag("val_resize_size", int)
    if resize_size and isinstance(settings.image_size, int):
        settings.crop_pct = settings.image_size / (resize_size + 0.01)  # the resize is rounded down from it
    try:
        # Both or neither: a std for pixels up to 255 would pass the check alone, and flatten every picture.
        normalisation = {key: numbers(checked(key, flags[key])) for key in ("mean", "std") if key in flags}
    except InputError:
        settings.has_unusable_normalisation = True
    else:
        settings.mean = normalisation.get("mean")
        settings.std = normalisation.get("std")
    return settings


def saved_class_names(entries: Mapping[str, Any]) -> list[tuple[str, list[str]]]:
    """Every list of class names among a checkpoint's entries or a module's attributes, with its key."""
    sections = [section for _, section in _sections(entries)]
    found = []
    for key in label_maps.KEYS:
        if key == "names":  # among settings, it may name anything
            continue
        for section in sections:
            names = label_maps.names_in_order(section.get(key))
            if len(names) > 1 and len(set(names)) == len(names):
                found.append((key, names))
    return found


def entries_as_text(checkpoint: Mapping[str, Any]) -> str:
    """The checkpoint's numbers, names and lists as a Python literal, for an export to put back."""
    entries = {}
    for key, value in checkpoint.items():
        is_setting = key in (*label_maps.KEYS, *_FLAG_SECTIONS, "mean", "std")
        if (is_setting or isinstance(value, np.generic)) and type(value) not in (list, tuple, dict):
            value = _as_builtins(value)
        if torch.is_tensor(value) or holds_tensors(value):
            continue
        try:
            text = repr(value)
            if len(text) < _LONGEST_ENTRY:
                entries[key] = ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, RecursionError):  # it is no literal
            continue
    return repr(entries)


def _flags(entries: Mapping[str, Any]) -> dict[str, Any]:
    """The settings as one flat dict. The script's own flags win, and then whatever is least deep."""
    flags: dict[str, Any] = {}
    for depth, section in _sections(entries):
        for prefix in _NORMALISATION_PREFIXES:
            mean = _as_builtins(section.get(f"{prefix}mean"))
            std = _as_builtins(section.get(f"{prefix}std"))
            # A score has a mean and a std too, but not one for each colour.
            if all(isinstance(values, list) and len(values) == 3 for values in (mean, std)):
                flags.setdefault("mean", mean)
                flags.setdefault("std", std)
        for key in ("arch", *_SIZE_KEYS):
            if key == "input_size" and depth > 1:  # this deep, it may be any layer's
                continue
            value = _as_builtins(section.get(key))
            if isinstance(value, int | str | list):
                flags.setdefault(key, value)
    for key in _FLAG_SECTIONS:
        own_flags = _as_builtins(entries.get(key))
        if isinstance(own_flags, dict):
            flags.update({name: value for name, value in own_flags.items() if value is not None})
    return flags


def _image_size(flags: Mapping[str, Any]) -> int | list[int] | None:
    size = next((flags[key] for key in _SIZE_KEYS if key in flags), None)
    sides: list[Any] = list(size[-2:]) if isinstance(size, list | tuple) else [size]
    if not sides or not all(isinstance(side, int) for side in sides):
        return None
    return sides[0] if len(set(sides)) == 1 else sides


def _sections(entries: Mapping[str, Any]) -> Iterator[tuple[int, Mapping[str, Any]]]:
    """`entries` and every mapping within its `_SECTIONS`, breadth first, each with its depth."""
    yield 0, entries
    waiting = deque((1, entries[key]) for key in _SECTIONS if key in entries)
    seen = set()
    while waiting:
        depth, value = waiting.popleft()
        if id(value) in seen or isinstance(value, Tensor | np.ndarray | ModuleType):
            continue
        seen.add(id(value))
        section = _as_builtins(value)
        if isinstance(section, dict):
            yield depth, section
        waiting.extend((depth + 1, child) for child in _children(value).values())


def _as_builtins(value: Any, depth: int = 3) -> Any:
    """The value as dicts, lists and scalars, down to `depth` levels."""
    value = _without_omegaconf(value)
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.squeeze().tolist() if np.prod(value.shape) <= MAX_CLASSES else None
    children = _children(value) if depth > 0 else {}
    if not children:
        return value
    converted = {key: _as_builtins(child, depth - 1) for key, child in children.items()}
    return list(converted.values()) if isinstance(value, list | tuple) else converted


def _children(value: Any) -> dict[Any, Any]:
    """An object's items and public attributes."""
    value = _without_omegaconf(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    attributes = getattr(value, "__dict__", {})
    children = {key: child for key, child in attributes.items() if not str(key).startswith("_")}
    if isinstance(value, Mapping):
        children.update(value)
    return children


def _without_omegaconf(value: Any) -> Any:
    """OmegaConf wraps each container and each value in an object of its own."""
    attributes = getattr(value, "__dict__", {})
    return attributes.get("_content", attributes.get("_val", value))
