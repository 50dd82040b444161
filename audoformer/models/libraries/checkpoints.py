"""Read a checkpoint file without running any of its code, and find the state dict in it."""

import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from audoformer.errors import InputError, some_of
from audoformer.models.libraries import other_formats

SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar", ".safetensors")
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "net", "network", "module")
_DEEPEST_NESTING = 8
# Where timm looks for a moving average (EMA) of the weights, and what other trainers call one.
_TIMM_AVERAGE_KEYS = ("state_dict_ema", "model_ema")
_AVERAGE_KEY = re.compile(r"(\w+_)?ema(_\w+)?($|\.)")
# The classes of the settings that trainers pickle beside the weights. They are never imported.
_SETTINGS_CLASSES = re.compile(
    r"(lightning|pytorch_lightning|lightning_fabric|omegaconf|mmengine|easydict|yacs|ml_collections|datetime"
    r"|albumentations|torchvision\.transforms|torch\.optim|torch\.nn\.modules\.loss|typing)\.[\w.]+"
    r"|argparse\.Namespace|types\.SimpleNamespace|pathlib\.(_local\.)?\w*Path|collections\.(defaultdict|deque)"
    r"|builtins\.(dict|list|tuple|int|float|str|bool|object|range|slice)"
    r"|[\w.]+\.([A-Z]\w*)?(Config|CFG|Arguments)"
)


class _AsMapping:
    """Stands in for a pickled object's class. The object's items and attributes land in a plain mapping."""

    def __new__(cls, *_: Any) -> Any:
        return OrderedDict()


def read_checkpoint(file: Path) -> Any:
    """The content of a `.safetensors` file or of a file from `torch.save`."""
    other_formats.refuse_file(file)
    unknown_classes: list[str] = []
    try:
        if file.suffix == ".safetensors":
            return load_file(file)
        with safe_globals(_numpy_types()):
            classes = _pickled_classes(file)
            unknown_classes = sorted(name for name in classes if not _SETTINGS_CLASSES.fullmatch(name))
            with safe_globals([(_AsMapping, name) for name in classes if name not in unknown_classes]):
                return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle raises many types
        other_formats.refuse_objects(unknown_classes)
        objects = f" ({some_of(unknown_classes, 3)})" if unknown_classes else ""
        raise InputError(
            f"{file.name} is damaged or holds more than weights{objects}. Save `model.state_dict()` alone."
        ) from error


def read_state_dict(file: Path) -> dict[str, Tensor]:
    """The weights in a checkpoint file, without anything else that it holds."""
    checkpoint = read_checkpoint(file)
    return state_dict_at(checkpoint, find_state_dict(checkpoint, file.name))


def find_state_dict(checkpoint: Any, name: str) -> list[str]:
    """The keys that lead to the model's state dict. `name` is what a message calls the checkpoint."""
    path: list[str] = []
    level = checkpoint if isinstance(checkpoint, Mapping) else {}
    while not _tensors(level) or any(_tensors(level.get(key)) for key in _STATE_DICT_KEYS):
        candidates = _keys_with_weights(level)
        usual = [key for key in _STATE_DICT_KEYS if key in candidates]
        if not candidates or len(path) > _DEEPEST_NESTING:
            raise InputError(f"{name} is not a state dict.")
        if len(candidates) > 1 and not usual:
            keys = some_of([str(key) for key in candidates])
            raise InputError(
                f"{name} is not a state dict. It has several, under {keys}: save the model's alone."
            )
        key = usual[0] if usual else candidates[0]
        path.append(key)
        level = level[key]
    other_formats.refuse_keys(_tensors(level))
    return path


def find_timm_average(checkpoint: Mapping[str, Any], path: Sequence[str]) -> list[str] | None:
    """The keys that lead to the averaged weights that timm would load in place of those at `path`."""
    levels = levels_along(checkpoint, path)
    for depth in reversed(range(len(path))):
        for key in _TIMM_AVERAGE_KEYS:
            if key != path[depth] and _tensors(levels[depth].get(key)):
                return [*path[:depth], key]
    return None


def has_average(checkpoint: Mapping[str, Any], path: Sequence[str]) -> bool:
    """Whether the checkpoint has averaged weights, under any name, besides the state dict at `path`."""
    *outer_levels, state_dict = levels_along(checkpoint, path)
    for level, taken in zip(outer_levels, path, strict=True):
        for key, value in level.items():
            if key != taken and _AVERAGE_KEY.match(str(key)) and holds_tensors(value):
                return True
    return bool(_keys_of_inner_average(_tensors(state_dict)))


def state_dict_at(checkpoint: Mapping[str, Any], path: Sequence[str]) -> dict[str, Tensor]:
    weights = _tensors(levels_along(checkpoint, path)[-1])
    averaged = _keys_of_inner_average(weights)
    return {key: weight for key, weight in weights.items() if key not in averaged}


def levels_along(checkpoint: Mapping[str, Any], path: Sequence[str]) -> list[Mapping[str, Any]]:
    """The nested mappings from the checkpoint itself down to the one at `path`."""
    levels = [checkpoint]
    for key in path:
        levels.append(levels[-1][key])
    return levels


def holds_tensors(value: Any, depth: int = 3) -> bool:
    """Whether it is a mapping with a tensor somewhere in its first `depth` levels."""
    if not isinstance(value, Mapping) or depth == 0:
        return False
    return any(torch.is_tensor(part) or holds_tensors(part, depth - 1) for part in value.values())


def _tensors(value: Any) -> dict[str, Tensor]:
    """The tensors of a state dict, to which a script may have added an epoch. Empty for anything else."""
    if not isinstance(value, Mapping):
        return {}
    tensors = {key: part for key, part in value.items() if torch.is_tensor(part) and isinstance(key, str)}
    other_entries = len(value) - len(tensors)
    return tensors if len(tensors) > 3 * other_entries else {}


def _keys_with_weights(level: Mapping[str, Any]) -> list[str]:
    """The keys that may lead to the model's state dict. An optimiser's or an average's are a last resort."""
    keys = [key for key, value in level.items() if holds_tensors(value)]
    keys = [key for key in keys if _tensors(level[key]) or key in _STATE_DICT_KEYS] or keys
    return [key for key in keys if key not in _TIMM_AVERAGE_KEYS] or keys[:1]


def _keys_of_inner_average(weights: Mapping[str, Tensor]) -> set[str]:
    """A LightningModule keeps the average as a second child, which then has about half of the keys."""
    keys = {key for key in weights if _AVERAGE_KEY.match(key)}
    return keys if len(weights) / 3 < len(keys) < len(weights) * 2 / 3 else set()


def _pickled_classes(file: Path) -> list[str]:
    """The qualified names of the classes in the file that `torch.load` would refuse."""
    try:
        return get_unsafe_globals_in_checkpoint(file)
    except ValueError:  # the format before PyTorch 1.6 cannot be searched, so allow the usual two
        return ["argparse.Namespace", "pathlib.PosixPath"]


def _numpy_types() -> list[Any]:
    """What `torch.load` must allow to read NumPy's scalars and arrays, as NumPy 1 or 2 pickled them."""
    allowed: list[Any] = [np.dtype, np.ndarray]
    allowed += [type(np.dtype(code)) for code in "?bhilqBHILQefdUO"]
    make_scalar = np.float64(0).__reduce__()[0]
    make_array = np.zeros(0).__reduce__()[0]
    for core in ("core", "_core"):
        allowed.append((make_scalar, f"numpy.{core}.multiarray.scalar"))
        allowed.append((make_array, f"numpy.{core}.multiarray._reconstruct"))
    return allowed
