"""Converts the tensors of a checkpoint of an earlier format version to today's form, when it is opened."""

import io
import json
import pickle
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from audoformer.core.outputs import Outputs
from audoformer.errors import InputError
from audoformer.runs.checkpoint_layout import PLAIN_TYPES, layout_bytes, stand_in, to_layout

_LAYOUT = "method/layout"
_PICKLED_TYPES = {
    (kind.__module__, kind.__name__): kind
    for kind in (*PLAIN_TYPES, dict, list, tuple, set, frozenset, deque, defaultdict, Counter, OrderedDict)
} | {("torch", "Size"): torch.Size, ("audoformer.core.outputs", "Outputs"): Outputs}


def upgraded_checkpoint(state: Mapping[str, Tensor], version: int) -> dict[str, Tensor]:
    if version >= 4:
        return dict(state)
    if version == 3:
        return {**state, _LAYOUT: layout_bytes(_layout_of_pickle(state[_LAYOUT].numpy().tobytes()))}
    upgraded = _with_todays_names(state, version)
    if "method/attributes/layout" in upgraded:
        return _with_layout_of_json(upgraded)
    return _with_layout_of_names(upgraded)


def _with_todays_names(state: Mapping[str, Tensor], version: int) -> dict[str, Tensor]:
    upgraded = {}
    for name, tensor in state.items():
        if version == 1 and re.search(r"/aux_\w+$", name) and not tensor.any():
            continue  # zeros stood for an ADM that had not run
        if re.match(r"method/(labelling|anchor|first_logits|settled|shares|class_prior)", name):
            continue  # the labelling is made again from the images
        name = re.sub(r"/tokens$", "/embeddings", name)
        upgraded[re.sub(r"^method/banks/", "bank/", name)] = tensor
    return upgraded


def _with_layout_of_names(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Up to version 2, a built-in method's tensors were named by a path such as `method/centroids/main`."""
    attributes: dict[str, Any] = {}
    for name in [name for name in state if name.startswith("method/")]:
        *parents, last = name.split("/")[1:]
        group = attributes
        for parent in parents:
            group = group.setdefault(parent, {})
        key = ".".join([*parents, last])
        state[f"method/{key}"] = state.pop(name)
        group[last] = stand_in("tensor", key, False)
    for name, value in attributes.items():
        if isinstance(value, dict) and {"features", "logits", "embeddings"} <= value.keys():
            attributes[name] = stand_in("Outputs", [value.get(field) for field in Outputs._fields])
    return state | {_LAYOUT: layout_bytes(attributes)}


def _with_layout_of_json(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Version 2 described the attributes of a user's method in JSON, as pairs of a kind and its content."""
    state = {name.replace("method/attributes/", "method/"): tensor for name, tensor in state.items()}

    def converted(described: list[Any], place: list[Any]) -> Any:
        kind, content = described
        if kind == "plain":
            return content
        if kind in ("tensor", "host"):
            return stand_in("tensor", content, kind == "host")
        if kind == "array":
            return stand_in("array", content, True)
        if kind in ("in place", "parameter"):
            key = content[1] if kind == "in place" else content
            return stand_in("made", place, stand_in("tensor", key, False))
        if kind in ("dict", "special dict"):
            items = {}
            for described_key, part in content:
                key = converted(described_key, [])
                items[key] = converted(part, [*place, key])
            return items if kind == "dict" else stand_in("made", place, items)
        if kind == "deque":
            return stand_in("deque", converted(content[0], place), content[1])
        if kind in ("list", "tuple", "set", "Size", "Outputs"):
            parts = [converted(part, [*place, at]) for at, part in enumerate(content)]
            if kind == "Outputs":
                return stand_in("Outputs", parts)
            return {"list": list, "tuple": tuple, "set": set, "Size": torch.Size}[kind](parts)
        if kind == "made":
            return stand_in("made", place, None)
        return stand_in("made", place, converted(content, []) if kind == "state" else {})

    described = json.loads(state[_LAYOUT].numpy().tobytes())
    layout = {name: converted(value, [name]) for name, value in described.items()}
    return state | {_LAYOUT: layout_bytes(layout)}


class _Reference:
    """A value that version 3 kept outside its pickle."""

    def __init__(self, kind: str, *content: Any) -> None:
        self.kind = kind
        self.content = content

    def __call__(self) -> None:
        """A reference may be the factory of a `defaultdict`, which has to be callable."""

    def as_stand_in(self) -> tuple[Any, ...]:
        if self.kind != "made":
            return stand_in(self.kind, *self.content[0])
        place, state = self.content
        place = [place] if isinstance(place, str) else place
        return stand_in("made", place, to_layout(state, _Reference.as_stand_in))


class _DataUnpickler(pickle.Unpickler):
    """It builds standard containers and nothing else, so no code runs."""

    def find_class(self, module: str, name: str) -> type:
        if (module, name) not in _PICKLED_TYPES:
            raise InputError(f"it names {module}.{name}, which is not data.")
        return _PICKLED_TYPES[module, name]

    def persistent_load(self, reference: tuple[Any, ...]) -> _Reference:
        return _Reference(*reference)


def _layout_of_pickle(content: bytes) -> Any:
    return to_layout(_DataUnpickler(io.BytesIO(content)).load(), _Reference.as_stand_in)
