"""Read weights as training scripts save them, and match them to a model. Nothing in a file is run."""

import argparse
import pickle
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path, PosixPath
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from audoformer.errors import InputError, some_of
from audoformer.settings import checked, numbers

HEADLESS = "it has no linear classification head. To train one, give it to `source` as --backbone."
_WRAPPING_KEYS = ("state_dict", "model_state_dict", "model")
_AVERAGED_KEYS = ("state_dict_ema", "model_ema")
# A number of outputs that no layer but the head has, which is how the head's weights are told apart.
_MARKED_OUTPUTS = 997


class Checkpoint(NamedTuple):
    weights: dict[str, Tensor]
    averaged: dict[str, Tensor] | None = None
    """A moving average of the weights, which some trainers save beside them."""
    stated: Mapping[str, Any] = {}
    """What the trainer's flags or timm's `pretrained_cfg` say of the model, in timm's names."""


class Matched(NamedTuple):
    weights: dict[str, Tensor]
    """Under the model's names."""
    outputs: int
    """Of the head; 0 if there is none."""
    renamed: dict[str, str]
    """The names that the head's weights came under, where they differ."""


def read_checkpoint(file: Path) -> Checkpoint:
    try:
        if file.suffix == ".safetensors":
            content: Any = load_file(file)
        else:
            with torch.serialization.safe_globals(_inert_types()):
                content = torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, EOFError, RuntimeError, OSError, LookupError, SafetensorError) as error:
        raise InputError(
            f"{file.name} is damaged or holds more than weights. Save `model.state_dict()` alone."
        ) from error
    return as_checkpoint(content, file.name)


def as_checkpoint(content: Any, name: str) -> Checkpoint:
    """A state dict, bare or as training scripts wrap it."""
    outer = content if isinstance(content, Mapping) else {}
    held = [key for key in outer if _is_state_dict(outer[key]) and key not in _AVERAGED_KEYS]
    key = next((key for key in _WRAPPING_KEYS if key in held), held[0] if len(held) == 1 else None)
    if key is None and not _is_state_dict(content):
        several = f" It has several, under {some_of(list(map(str, held)))}: save the model's alone." * bool(
            held
        )
        raise InputError(f"{name} is not a state dict.{several}")
    flags: dict[str, Any] = {}
    for part in ("pretrained_cfg", "hyper_parameters", "args"):
        section = vars(outer[part]) if isinstance(outer.get(part), argparse.Namespace) else outer.get(part)
        if isinstance(section, Mapping):
            flags |= {flag: value for flag, value in section.items() if value is not None}
    averaged = next((dict(outer[key]) for key in _AVERAGED_KEYS if _is_state_dict(outer.get(key))), None)
    return Checkpoint(dict(content if key is None else outer[key]), averaged, _stated(flags))


def _stated(flags: Mapping[str, Any]) -> dict[str, Any]:
    kinds = {"gp": str, "model_kwargs": Mapping, "crop_pct": float, "crop_mode": str, "interpolation": str}
    stated = {
        key: flags[key] for key, kind in kinds.items() if isinstance(flags.get(key), kind) and flags[key]
    }
    for key in flags.keys() & {"mean", "std"}:
        with suppress(InputError):
            stated[key] = numbers(checked(key, flags[key]))
    sizes = [flags[key] for key in ("val_crop_size", "img_size", "image_size", "input_size") if key in flags]
    sides = sizes[0][-2:] if sizes and isinstance(sizes[0], list | tuple) else sizes[:1]
    if sides and all(isinstance(side, int) for side in sides):
        stated["img_size"] = square_side(sides)
        if isinstance(flags.get("val_resize_size"), int):
            stated["crop_pct"] = stated["img_size"] / (flags["val_resize_size"] + 0.01)
    stated["unread"] = sorted((flags.keys() & {"mean", "std"}) - stated.keys())
    return stated


def square_side(size: Any) -> int | None:
    """From a number, a pair, or timm's (channels, height, width)."""
    if isinstance(size, list | tuple) and len(set(size[-2:])) > 1:
        raise InputError(f"only square inputs are supported, not {size}.")
    side: int | None = size[-1] if isinstance(size, list | tuple) else size
    return side


def without_prefix(weights: Mapping[str, Tensor], expected: Collection[str]) -> dict[str, Tensor]:
    """The model's own part of `weights`, which a wrapper may have prefixed and put others' beside."""
    weights = {key.replace("_orig_mod.", ""): value for key, value in weights.items()}
    prefixes = Counter(
        key[:start]
        for key in weights
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key)))
        if key[start:] in expected
    )
    prefix = prefixes.most_common(1)[0][0] if prefixes else ""
    parts = {key.partition(".")[0] for key in expected}
    own = {key for key in weights if key.startswith(prefix)}
    inner = {key.removeprefix(prefix): value for key, value in weights.items() if key in own}
    # A loss's class weights and a metric's counts are vectors. A matrix is another layer, or another model.
    others = [
        key for key in weights.keys() - own if weights[key].ndim > 1 and weights[key].is_floating_point()
    ]
    outside = (weights.keys() - own) | {key for key in inner if key.partition(".")[0] not in parts}
    if others := others + [key for key in outside - set(others) if re.search(r"(mean|std)$", key)]:
        raise InputError(
            f"beside the model it has other layers ({some_of(sorted(others), 3)}). In "
            "Python, give the module. "
            "Or save the inner model's state dict, and give any normalisation as --mean and --std."
        )
    return {key: value for key, value in inner.items() if value.ndim > 1 or key.partition(".")[0] in parts}


def match(build: Callable[[int], nn.Module], weights: Mapping[str, Tensor]) -> Matched:
    """`build` makes the model for a number of outputs."""
    expected = {key: value.shape for key, value in build(_MARKED_OUTPUTS).state_dict().items()}
    state, renamed = without_prefix(weights, expected), {}
    head = [key for key, shape in expected.items() if shape[:1] == (_MARKED_OUTPUTS,)]
    for key in head:
        # A head of `Sequential(Dropout, Linear)` has its layer's position in its names.
        found = [other for other in state if _unnumbered(other) == _unnumbered(key) and other not in expected]
        if key not in state and len(found) == 1:
            state[key], renamed[key] = state.pop(found[0]), found[0]
    return Matched(state, next((len(state[key]) for key in head if key in state), 0), renamed)


def fill(module: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    """The module, in eval mode, with a copy of these weights."""
    own = module.state_dict()
    weights = {key: torch.tensor(0) for key in own if key.endswith("num_batches_tracked")} | dict(weights)
    unsaved = {name for name, _ in module.named_buffers()} - own.keys()  # older releases saved some
    weights = {key: value for key, value in weights.items() if key not in unsaved}
    shapes = [{(key, tensor.shape) for key, tensor in state.items()} for state in (own, weights)]
    if odd := sorted({key for key, _ in shapes[0] ^ shapes[1]}):
        raise InputError(f"its weights do not match its architecture, at {some_of(odd, 3)}.")
    copies = {key: value.detach().to("cpu", own[key].dtype, copy=True) for key, value in weights.items()}
    module.load_state_dict(copies, assign=True)
    return module.eval()


def _unnumbered(key: str) -> str:
    return re.sub(r"\.\d+\.", ".", key)


def _is_state_dict(content: Any) -> bool:
    return isinstance(content, Mapping) and bool(content) and all(map(torch.is_tensor, content.values()))


def _inert_types() -> list[Any]:
    """What trainers save beside the weights: their flags, paths, and scores that NumPy computed."""
    numbers = [type(np.dtype(code)) for code in "?bhilqBHILQefd"]
    scalar, array = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    in_each_numpy = [
        (function, f"numpy.{core}.multiarray.{name}")
        for function, name in ((scalar, "scalar"), (array, "_reconstruct"))
        for core in ("core", "_core")
    ]
    return [argparse.Namespace, PosixPath, np.dtype, np.ndarray, *numbers, *in_each_numpy]
