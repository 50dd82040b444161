"""How a checkpoint stores the containers around a method's tensors.

A layout is nested data that `torch.load` reads with `weights_only`. Any other value is a stand-in: a tuple
that starts with "audoformer:KIND". The method's own kinds are:

- "tensor" and "array": the key of a tensor in the checkpoint, and whether it was on the host;
- "made": the `Place` of an object that the method's `start` makes, and the layout of its state.
"""

import io
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from audoformer.core.outputs import Outputs
from audoformer.errors import InputError

Place = int | list[Any]
"""An object's number among those that `start` made, or the keys that lead to it from the method."""

PLAIN_TYPES = (bool, int, float, str, type(None))
_PREFIX = "audoformer:"
_MAPPINGS = (dict, OrderedDict, Counter)
_SEQUENCES = (list, tuple, set, torch.Size)
# The factories of a defaultdict that can be stored by name.
_FACTORIES = {kind.__name__: kind for kind in (*PLAIN_TYPES, *_MAPPINGS, *_SEQUENCES, deque, defaultdict)}


def stand_in(kind: str, *content: Any) -> tuple[Any, ...]:
    return (_PREFIX + kind, *content)


def kind_of(value: Any) -> str | None:
    """The kind of a stand-in, and None for any other value."""
    if type(value) is tuple and value and isinstance(value[0], str) and value[0].startswith(_PREFIX):
        return value[0].removeprefix(_PREFIX)
    return None


def to_layout(value: Any, replace: Callable[[Any], Any]) -> Any:
    """`replace` gives the stand-in for a value that is neither plain nor a standard container."""
    kind = type(value)
    if kind in PLAIN_TYPES or kind_of(value):
        return value
    if kind in _MAPPINGS:
        return kind({key: to_layout(part, replace) for key, part in value.items()})
    if kind in _SEQUENCES:
        return kind([to_layout(part, replace) for part in value])
    if kind is defaultdict:
        return stand_in("defaultdict", *to_layout((value.default_factory, dict(value)), replace))
    if kind is deque:
        return stand_in("deque", to_layout(list(value), replace), value.maxlen)
    if kind in (frozenset, Outputs):
        return stand_in(kind.__name__, to_layout(list(value), replace))
    if kind is type and value in _FACTORIES.values():
        return stand_in("type", value.__name__)
    return replace(value)


def from_layout(layout: Any, revive: Callable[[tuple[Any, ...]], Any]) -> Any:
    """The value that `to_layout` was given. `revive` undoes its `replace`."""
    match kind_of(layout):
        case None if type(layout) in _MAPPINGS:
            return type(layout)({key: from_layout(part, revive) for key, part in layout.items()})
        case None if type(layout) in _SEQUENCES:
            return type(layout)([from_layout(part, revive) for part in layout])
        case None:
            return layout
        case "defaultdict":
            return defaultdict(*from_layout(list(layout[1:]), revive))
        case "deque":
            return deque(from_layout(layout[1], revive), layout[2])
        case "frozenset":
            return frozenset(from_layout(layout[1], revive))
        case "Outputs":
            return Outputs._make(from_layout(layout[1], revive))
        case "type":
            return _FACTORIES[layout[1]]
    return revive(layout)


def layout_bytes(layout: Any) -> Tensor:
    buffer = io.BytesIO()
    torch.save(layout, buffer)
    return torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)


def read_layout(content: Tensor) -> Any:
    try:
        return torch.load(io.BytesIO(content.cpu().numpy().tobytes()), weights_only=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        raise InputError("Cannot resume: the checkpoint holds something that is not data.") from error
