"""Whatever a method keeps on `self`, for a checkpoint.

Tensors go into the checkpoint as they are. The containers around them are pickled, and read back by an
unpickler that can build nothing else, so no code runs.
"""

import io
import pickle
import warnings
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from audoformer.core.outputs import Outputs
from audoformer.errors import InputError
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
_PLAIN = (*_CONTAINERS, bool, int, float, str, type(None))
_BY_NAME = {(kind.__module__, kind.__name__): kind for kind in _PLAIN}


def kept(method: Method) -> dict[str, Any]:
    return {
        name: value for name, value in vars(method).items() if name not in ("model", "settings", "device")
    }


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(part)
        if isinstance(value, defaultdict):
            yield value.default_factory
    else:
        yield value


class MethodState:
    """What `start` made is filled in place, since other tensors may view it and an optimiser may hold it."""

    def __init__(self, method: Method) -> None:
        self._method, self._started = method, kept(method)
        self.made = [part for part in leaves(self._started) if not _by_value(part)]
        self._of_the_model = {id(part) for part in (*method.model.modules(), *method.model.parameters())}

    def saved(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        places = {id(part): place for place, part in enumerate(self.made)}
        names = {id(value): name for name, value in kept(self._method).items()}

        def stored(tensor: Tensor) -> tuple[str, bool]:
            tensors[key := str(len(tensors))] = tensor.detach()
            return key, tensor.is_cpu

        class Pickler(pickle.Pickler):
            def persistent_id(_, value: Any) -> tuple[Any, ...] | None:
                if type(value) in _PLAIN or any(value is kind for kind in _PLAIN):
                    return None
                if _by_value(value):
                    return "array", stored(torch.from_numpy(np.array(value)))
                if isinstance(value, Tensor) and id(value) not in places:
                    return "tensor", stored(value)
                state: Any = None
                if id(value) not in self._of_the_model:
                    state = (
                        value.detach() if isinstance(value, Tensor) else getattr(value, "state_dict", dict)()
                    )
                return "made", places.get(id(value), names.get(id(value))), state

        Pickler(file := io.BytesIO(), protocol=4).dump(kept(self._method))
        return tensors | {"layout": torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)}

    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        class Unpickler(pickle.Unpickler):
            def find_class(_, module: str, name: str) -> type:
                if (module, name) not in _BY_NAME:
                    raise InputError(
                        f"Cannot resume: the checkpoint names {module}.{name}, which is not data."
                    )
                return _BY_NAME[module, name]

            def persistent_load(_, reference: tuple[Any, ...]) -> Any:
                if reference[0] == "made":
                    return self._refilled(*reference[1:])
                kind, (key, on_host) = reference
                tensor = tensors[key].cpu() if on_host else tensors[key]
                return tensor.numpy()[()] if kind == "array" else tensor

        vars(self._method).update(Unpickler(io.BytesIO(tensors["layout"].cpu().numpy().tobytes())).load())

    def _refilled(self, place: int | str | None, state: Any) -> Any:
        """By its place among what `start` made, or else by the name of its attribute."""
        made = self.made[place] if isinstance(place, int) else self._started.get(place or "")
        if made is None:
            raise InputError("Cannot resume: the method holds an object that its `start` does not make.")
        return made if state is None else refilled(made, state)


def refilled(made: Any, state: Any) -> Any:
    if isinstance(made, Tensor):
        state = state.to(made.device)
        if (made.shape, made.dtype) != (state.shape, state.dtype):
            made.data = state
        elif not torch.equal(made, state):  # an expanded tensor cannot be written to
            made.data.copy_(state)
    elif hasattr(made, "load_state_dict"):
        made.load_state_dict(state)
    elif not callable(made):
        warnings.warn(
            f"A checkpoint holds no {type(made).__name__}, so it is as `start` made it.", stacklevel=2
        )
    return made


def _by_value(value: Any) -> bool:
    return type(value) in _PLAIN or (
        isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    )
