"""Whatever a method keeps on `self`, as named tensors for a checkpoint. Reading them back runs no code."""

import copy
import json
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from audoformer.core.outputs import Outputs
from audoformer.errors import InputError

_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "Size": torch.Size}
_ABSENT = object()


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(part)
    else:
        yield value


def packed(attributes: Mapping[str, Any], model: nn.Module, made: Sequence[Tensor]) -> dict[str, Tensor]:
    """The tensors by number, and a `layout` in JSON for the rest. The `model`'s parts are saved elsewhere.

    `made` has the tensors that `start` left, which others may be views of, or an optimiser may hold.
    """
    places = {id(tensor): place for place, tensor in enumerate(made)}
    tensors: dict[str, Tensor] = {}
    models = {id(part) for part in (*model.modules(), *model.parameters())}

    def numbered(tensor: Tensor) -> str:
        tensors[key := str(len(tensors))] = tensor.detach()
        return key

    def layout(value: Any) -> list[Any]:
        if id(value) in models:
            return ["made", None]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            return ["array", numbered(torch.from_numpy(np.array(value)))]
        if isinstance(value, bool | int | float | str | None):
            return ["plain", value]
        if id(value) in places:
            return ["in place", [places[id(value)], numbered(value)]]
        if isinstance(value, Tensor):
            kind = "parameter" if isinstance(value, nn.Parameter) else "host" if value.is_cpu else "tensor"
            return [kind, numbered(value)]
        if hasattr(value, "load_state_dict"):
            return ["state", layout(value.state_dict())]
        if isinstance(value, dict):
            kind = "dict" if type(value) in (dict, OrderedDict) else "special dict"
            return [kind, [[layout(key), layout(part)] for key, part in value.items()]]
        if isinstance(value, deque):
            return ["deque", [layout(list(value)), value.maxlen]]
        if type(value) in (*_COLLECTIONS.values(), Outputs):
            return [type(value).__name__, [layout(part) for part in value]]
        return ["made" if callable(value) else "unknown", type(value).__name__]

    text = json.dumps({name: layout(value) for name, value in attributes.items()})
    return tensors | {"layout": torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}


def unpacked(
    tensors: Mapping[str, Tensor], started: Mapping[str, Any], made: Sequence[Tensor]
) -> dict[str, Any]:
    """`started` has the attributes as `start` leaves them. Its modules and tensors are filled in place."""

    def value_of(layout: list[Any], now: Any, name: str) -> Any:
        kind, content = layout
        if kind == "plain":
            return content
        if kind in ("tensor", "host"):
            return tensors[content].cpu() if kind == "host" else tensors[content]
        if kind == "array":
            return tensors[content].cpu().numpy()[()]
        if kind == "in place":
            return _refilled(made[content[0]], tensors[content[1]])
        if kind == "dict" or (kind == "special dict" and isinstance(now, dict)):
            before = now if isinstance(now, dict) else {}
            (filled := copy.copy(before)).clear()  # a defaultdict stays one
            for key_layout, part in content:
                key = value_of(key_layout, _ABSENT, name)
                known = key in before or (isinstance(before, defaultdict) and before.default_factory)
                filled[key] = value_of(part, before[key] if known else _ABSENT, name)
            return filled
        if kind == "deque":
            return deque(value_of(content[0], _ABSENT, name), content[1])
        if kind in (*_COLLECTIONS, "Outputs"):
            earlier = iter(now if isinstance(now, list | tuple) else ())
            parts = [value_of(part, next(earlier, _ABSENT), name) for part in content]
            return Outputs(*parts) if kind == "Outputs" else _COLLECTIONS[kind](parts)
        if now is _ABSENT or now is None:
            raise InputError(
                f"Cannot resume: a checkpoint cannot build the method's `self.{name}`. Make it in `start`."
            )
        if kind == "parameter":
            now.data.copy_(tensors[content])
        elif kind == "state":
            now.load_state_dict(value_of(content, _ABSENT, name))
        elif kind == "unknown":
            message = f"A checkpoint holds no {content}, so `self.{name}` is as `start` made it."
            warnings.warn(message, stacklevel=2)
        return now

    layouts = json.loads(tensors["layout"].cpu().numpy().tobytes())
    return {name: value_of(layout, started.get(name, _ABSENT), name) for name, layout in layouts.items()}


def _refilled(tensor: Tensor, saved: Tensor) -> Tensor:
    saved = saved.to(tensor.device)
    if (tensor.shape, tensor.dtype) != (saved.shape, saved.dtype):
        tensor.data = saved
    elif not torch.equal(tensor, saved):  # an expanded tensor cannot be written to
        tensor.data.copy_(saved)
    return tensor
