"""Read a checkpoint as training scripts save it: the weights, and what it says of the model.

Nothing in a file is run.
"""

import ast
import re
from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from audoformer.data import label_maps
from audoformer.data.classes import MAX_CLASSES
from audoformer.errors import InputError, some_of
from audoformer.models.libraries import other_formats
from audoformer.settings import checked, numbers

_WRAPPING_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network", "module")
_AVERAGED_KEYS = ("state_dict_ema", "model_ema")  # those that timm prefers
_AVERAGED = re.compile(r"(\w+_)?ema(_\w+)?($|\.)")
# Where a script keeps its own flags, the later winning; and where it may keep anything, at any depth.
_FLAGS = ("pretrained_cfg", "hyper_parameters", "args")
_SECTIONS = (*_FLAGS, "hparams", "datamodule_hyper_parameters", "config", "cfg", "opt", "meta", "transform")
_SIZES = ("val_crop_size", "img_size", "image_size", "input_size")
# What trainers pickle beside the weights. Their classes are never imported.
_PASSIVE = re.compile(
    r"(lightning|pytorch_lightning|lightning_fabric|omegaconf|mmengine|easydict|yacs|ml_collections|datetime"
    r"|albumentations|torchvision\.transforms|torch\.optim|torch\.nn\.modules\.loss|typing)\.[\w.]+"
    r"|argparse\.Namespace|types\.SimpleNamespace|pathlib\.(_local\.)?\w*Path|collections\.(defaultdict|deque)"
    r"|builtins\.(dict|list|tuple|int|float|str|bool|object|range|slice)"
    r"|[\w.]+\.([A-Z]\w*)?(Config|CFG|Arguments)"
)


class Checkpoint(NamedTuple):
    weights: dict[str, Tensor]
    averaged: dict[str, Tensor] | None = None
    """A moving average of the weights, which some trainers save beside them."""
    stated: Mapping[str, Any] = {}
    """What the trainer's flags or timm's `pretrained_cfg` say of the model, in timm's names."""
    path: tuple[str, ...] = ()
    """The keys that lead to `weights`."""
    averaged_path: tuple[str, ...] = ()
    entries: str = "{}"
    """The numbers, names and lists that lie beside them, as a Python literal."""


class _Passive:
    """Stands for an object's class, and gives a mapping that takes the object's items and attributes."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def read_checkpoint(file: Path) -> Checkpoint:
    foreign: list[str] = []
    other_formats.refuse_file(file)
    try:
        if file.suffix == ".safetensors":
            content: Any = load_file(file)
        else:
            with safe_globals(_numpy_types()):
                names = ["argparse.Namespace", "pathlib.PosixPath"]
                with suppress(ValueError):  # the format before PyTorch 1.6 cannot be searched
                    names = get_unsafe_globals_in_checkpoint(file)
                foreign = sorted(name for name in names if not _PASSIVE.fullmatch(name))
                with safe_globals([(_Passive, name) for name in names if name not in foreign]):
                    content = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle raises many types
        other_formats.refuse_objects(foreign)
        objects = f" ({some_of(foreign, 3)})" * bool(foreign)
        raise InputError(
            f"{file.name} is damaged or holds more than weights{objects}. Save `model.state_dict()` alone."
        ) from error
    return as_checkpoint(content, file.name)


def as_checkpoint(content: Any, name: str) -> Checkpoint:
    """A state dict, bare or as training scripts wrap it."""
    outer = level = content if isinstance(content, Mapping) else {}
    path: tuple[str, ...] = ()
    around = dict(outer)
    averaged, averaged_path, others = None, path, []
    while not (weights := _state_dict(level)) or any(_state_dict(level.get(key)) for key in _WRAPPING_KEYS):
        held = [key for key, part in level.items() if _holds_tensors(part)]
        held = [key for key in held if _state_dict(level[key]) or key in _WRAPPING_KEYS] or held
        if len(held) > 1 and (key := next((key for key in _AVERAGED_KEYS if key in held), None)):
            averaged, averaged_path = _state_dict(level[key]) or None, (*path, key)
            held.remove(key)
        key = next((key for key in _WRAPPING_KEYS if key in held), held[0] if len(held) == 1 else None)
        if key is None or len(path) > 8:
            several = f" It has several, under {some_of(list(map(str, held)))}: save the model's alone."
            raise InputError(f"{name} is not a state dict.{several * bool(held)}")
        others += [str(other) for other in held if other != key]
        path, level, around = (*path, key), level[key], {**level, **around}
    other_formats.refuse_keys(weights)
    # A LightningModule keeps the average as a second child.
    inner = {key for key in weights if _AVERAGED.match(key)}
    if len(weights) / 3 < len(inner) < len(weights) * 2 / 3:
        weights, others = {key: value for key, value in weights.items() if key not in inner}, list(inner)
    stated = _stated(around) | {"other_average": any(map(_AVERAGED.match, others))}
    return Checkpoint(weights, averaged, stated, path, averaged_path, repr(_entries(outer)))


def stated_names(holder: Mapping[str, Any]) -> list[list[str]]:
    """All that may be the classes' names, in a checkpoint or among a module's attributes."""
    sections = [section for _, section in _sections(holder)]
    keys = [key for key in label_maps.KEYS if key != "names"]  # among settings, they may be of anything
    found = (label_maps.names_in_order(part.get(key)) for key in keys for part in sections)
    return [names for names in found if len(set(names)) == len(names) > 1]


def _entries(outer: Mapping[str, Any]) -> dict[str, Any]:
    """Those that can be stored as text, and read back without running code."""
    entries = {}
    for key, value in outer.items():
        read = key in (*label_maps.KEYS, *_FLAGS, "mean", "std") or isinstance(value, np.generic)
        value = _plain(value) if read and type(value) not in (list, tuple, dict) else value
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            if not (torch.is_tensor(value) or _holds_tensors(value)) and len(text := repr(value)) < 2**20:
                entries[key] = ast.literal_eval(text)
    return entries


def _holds_tensors(content: Any, depth: int = 3) -> bool:
    parts = content.values() if isinstance(content, Mapping) and depth else ()
    return any(torch.is_tensor(part) or _holds_tensors(part, depth - 1) for part in parts)


def _state_dict(content: Any) -> dict[str, Tensor]:
    """Its tensors, if it is one. A script may have added an epoch or a score to it."""
    if not isinstance(content, Mapping):
        return {}
    tensors = {
        key: value for key, value in content.items() if torch.is_tensor(value) and isinstance(key, str)
    }
    return tensors if len(tensors) > 3 * (len(content) - len(tensors)) else {}


def _stated(outer: Mapping[str, Any]) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    for depth, section in _sections(outer):
        for prefix in ("", "image_", "img_", "norm_", "normalize_"):
            # A score has a mean and a std too, but not one for each colour.
            pair = {key: section.get(prefix + key) for key in ("mean", "std")}
            if all(isinstance(_plain(part), list) and len(_plain(part)) == 3 for part in pair.values()):
                flags = _plain(pair) | flags
        for key in ("arch", *_SIZES):
            if key == "input_size" and depth > 1:  # so far in, it may be any layer's
                continue
            if isinstance(value := _plain(section.get(key)), int | str | list):
                flags.setdefault(key, value)
    for key in _FLAGS:
        if isinstance(section := _plain(outer.get(key)), dict):
            flags |= {flag: value for flag, value in section.items() if value is not None}
    kinds = {"gp": str, "model_kwargs": dict, "crop_pct": float, "crop_mode": str, "interpolation": str}
    stated = {
        key: flags[key]
        for key, kind in (kinds | {"arch": str}).items()
        if isinstance(flags.get(key), kind) and flags[key]
    }
    for key in flags.keys() & {"mean", "std"}:
        with suppress(InputError):
            stated[key] = numbers(checked(key, flags[key]))
    sizes = [flags[key] for key in _SIZES if key in flags]
    sides = sizes[0][-2:] if sizes and isinstance(sizes[0], list | tuple) else sizes[:1]
    if sides and all(isinstance(side, int) for side in sides):
        stated["img_size"] = sides[0] if len(set(sides)) == 1 else list(sides)
        if isinstance(flags.get("val_resize_size"), int) and len(set(sides)) == 1:
            stated["crop_pct"] = stated["img_size"] / (flags["val_resize_size"] + 0.01)
    stated["unread"] = sorted((flags.keys() & {"mean", "std"}) - stated.keys())
    if stated["unread"]:  # a std for pixels to 255 passes alone, and would flatten every picture
        stated = {key: value for key, value in stated.items() if key not in ("mean", "std")}
    tasks = (str(flags.get(key)) for key in ("task", "problem_type"))
    stated["multi_label"] = any(re.match(r"multi[-_]?label", task) for task in tasks)
    return stated | {"names": stated_names(outer)}


def _sections(outer: Mapping[str, Any]) -> Iterator[tuple[int, Mapping[str, Any]]]:
    """`outer`, and every mapping in the parts of it that hold settings, by their depth."""
    yield 0, outer
    waiting, seen = deque((1, outer[key]) for key in _SECTIONS if key in outer), set()
    while waiting:
        depth, part = waiting.popleft()
        if id(part) in seen or isinstance(part, Tensor | np.ndarray | ModuleType):
            continue
        seen.add(id(part))
        if isinstance(plain := _plain(part), dict):
            yield depth, plain
        waiting.extend((depth + 1, inner) for inner in _parts(part).values())


def _parts(value: Any) -> dict[Any, Any]:
    """The items and public attributes of whatever holds settings."""
    value = _unwrapped(value)
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    public = {key: part for key, part in getattr(value, "__dict__", {}).items() if str(key)[:1] != "_"}
    return public | (dict(value) if isinstance(value, Mapping) else {})


def _unwrapped(value: Any) -> Any:
    """OmegaConf wraps each container and each value."""
    attributes = getattr(value, "__dict__", {})
    return attributes.get("_content", attributes.get("_val", value))


def _plain(value: Any, depth: int = 3) -> Any:
    """As dicts, lists and scalars, down to a setting that is itself a mapping of lists."""
    value = _unwrapped(value)
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.squeeze().tolist() if np.prod(value.shape) <= MAX_CLASSES else None
    if not (depth and (parts := _parts(value))):
        return value
    plain = {key: _plain(part, depth - 1) for key, part in parts.items()}
    return list(plain.values()) if isinstance(value, list | tuple) else plain


def _numpy_types() -> list[Any]:
    """For the scores that NumPy computed, and the names that a label encoder keeps."""
    kinds = [type(np.dtype(code)) for code in "?bhilqBHILQefdUO"]
    scalar, array = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    in_each_numpy = [
        (function, f"numpy.{core}.multiarray.{name}")
        for function, name in ((scalar, "scalar"), (array, "_reconstruct"))
        for core in ("core", "_core")
    ]
    return [np.dtype, np.ndarray, *kinds, *in_each_numpy]
