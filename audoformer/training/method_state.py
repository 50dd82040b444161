"""Whatever a method keeps on `self`, as part of a checkpoint.

The attributes are saved by `torch.save` and read with `weights_only`, so no code runs. Tensors, and the
values that this loader does not know, are replaced by stand-ins, which `runs.checkpoint_layout` describes.
"""

import warnings
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from audoformer.core.outputs import Outputs
from audoformer.errors import InputError
from audoformer.runs.checkpoint_layout import (
    PLAIN_TYPES,
    Place,
    from_layout,
    kind_of,
    layout_bytes,
    read_layout,
    stand_in,
    to_layout,
)
from audoformer.training.methods.base import Method

_CONTAINERS = (
    dict,
    list,
    tuple,
    set,
    frozenset,
    deque,
    defaultdict,
    Counter,
    OrderedDict,
    torch.Size,
    Outputs,
)


def attributes_of(method: Method) -> dict[str, Any]:
    """All that is on `self`, less what the trainer has put there."""
    return {
        name: value for name, value in vars(method).items() if name not in ("model", "settings", "device")
    }


def leaves(value: Any) -> Iterator[Any]:
    """The values in nested lists, tuples and mappings."""
    if isinstance(value, Mapping):
        for part in value.values():
            yield from leaves(part)
        if isinstance(value, defaultdict):
            yield value.default_factory
    elif isinstance(value, list | tuple):
        for part in value:
            yield from leaves(part)
    else:
        yield value


class MethodState:
    """Saves and restores a method that has just been started.

    A resumed run calls `start` again. The tensors and objects that it makes are filled in place, because
    other tensors may be views of them and an optimiser may hold them.
    """

    def __init__(self, method: Method) -> None:
        self._method = method
        self._started = attributes_of(method)
        self._made = [value for value in leaves(self._started) if not _is_data(value)]
        self._model_parts = {id(part) for part in (*method.model.modules(), *method.model.parameters())}

    def saved(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        attributes = attributes_of(self._method)
        places: dict[int, Place] = {id(value): [name] for name, value in attributes.items()}
        places |= {id(value): number for number, value in enumerate(self._made)}
        made = {id(value) for value in self._made}

        def stored(kind: str, tensor: Tensor) -> Any:
            key = str(len(tensors))
            tensors[key] = tensor.detach()
            return stand_in(kind, key, tensor.is_cpu)

        def replaced(value: Any) -> Any:
            if _is_numeric_array(value):
                return stored("array", torch.from_numpy(np.array(value)))
            if isinstance(value, Tensor) and id(value) not in made:
                return stored("tensor", value)
            state = None
            if id(value) not in self._model_parts:
                if isinstance(value, Tensor):
                    state = stored("tensor", value)
                else:
                    state = to_layout(value.state_dict() if hasattr(value, "state_dict") else {}, replaced)
            return stand_in("made", places.get(id(value)), state)

        layout = to_layout(attributes, replaced)
        return tensors | {"layout": layout_bytes(layout)}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        def revived(value: tuple[Any, ...]) -> Any:
            if kind_of(value) == "made":
                _, place, state = value
                made = self._made_at(place)
                return made if state is None else _refilled(made, from_layout(state, revived))
            _, key, was_on_host = value
            tensor = tensors[key].cpu() if was_on_host else tensors[key]
            return tensor.numpy()[()] if kind_of(value) == "array" else tensor

        vars(self._method).update(from_layout(read_layout(tensors["layout"]), revived))

    def _made_at(self, place: Place | None) -> Any:
        try:
            if isinstance(place, int):
                return self._made[place]
            found = self._started
            for key in place or [None]:
                found = found[key]
            return found
        except (LookupError, TypeError):
            raise InputError(
                "Cannot resume: the method holds an object that its `start` does not make."
            ) from None


def _refilled(made: Any, state: Any) -> Any:
    if isinstance(made, Tensor):
        state = state.to(made.device)
        if made.shape != state.shape or made.dtype != state.dtype:
            made.data = state
        elif not torch.equal(made, state):  # an expanded tensor cannot be written to
            made.data.copy_(state)
    elif hasattr(made, "load_state_dict"):
        made.load_state_dict(state)
    elif isinstance(made, dict) and state:
        made.clear()
        made.update(state)
    elif not callable(made):
        warnings.warn(
            f"A checkpoint holds no {type(made).__name__}, so it is as `start` made it.", stacklevel=2
        )
    return made


def _is_numeric_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"


def _is_data(value: Any) -> bool:
    """Whether a checkpoint holds the value itself, so that `start` need not make it."""
    return type(value) in (*PLAIN_TYPES, *_CONTAINERS) or _is_numeric_array(value)
