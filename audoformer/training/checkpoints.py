"""When to save a checkpoint, and how a loop's state becomes named tensors."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from audoformer.core.outputs import Outputs

_SHARE_OF_TIME = 0.05
_CHEAP_SECONDS = 0.25


class Trigger(Enum):
    """Its value is the seconds that must have passed since the last checkpoint."""

    NOW = -1
    EPOCH = 0
    STEP = 60


class CheckpointSchedule:
    """Passes over the checkpoints that would take more than a twentieth of a run's time."""

    def __init__(self) -> None:
        self._saved_at, self._cost = time.perf_counter(), 0.0

    def is_due(self, trigger: Trigger) -> bool:
        wait = max(trigger.value, (self._cost - _CHEAP_SECONDS) / _SHARE_OF_TIME)
        return trigger is Trigger.NOW or time.perf_counter() - self._saved_at >= wait

    @contextmanager
    def saving(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._saved_at = time.perf_counter()
        self._cost = self._saved_at - started


def flattened(value: Any, path: str = "") -> dict[str, Tensor]:
    """Tensors in dicts and `Outputs`, under names such as `method/banks/logits`. None is left out."""
    if isinstance(value, Tensor):
        return {path: value}
    parts = value._asdict() if isinstance(value, Outputs) else value or {}
    named = (flattened(part, f"{path}/{key}" if path else key) for key, part in parts.items())
    return {name: tensor for tensors in named for name, tensor in tensors.items()}


def nested(state: Mapping[str, Tensor], device: torch.device) -> Any:
    """What `flattened` was given."""
    groups: dict[str, dict[str, Tensor]] = {}
    for name, tensor in state.items():
        key, _, rest = name.partition("/")
        groups.setdefault(key, {})[rest] = tensor
    parts: dict[str, Any] = {
        key: _placed(group[""], device) if "" in group else nested(group, device)
        for key, group in groups.items()
    }
    is_outputs = {"features", "logits", "embeddings"} <= parts.keys() <= set(Outputs._fields)
    return Outputs._make(map(parts.get, Outputs._fields)) if is_outputs else parts


def _placed(tensor: Tensor, device: torch.device) -> Tensor:
    # mps has no float64, so such a tensor was on the host when it was saved.
    return tensor if device.type == "mps" and tensor.dtype == torch.float64 else tensor.to(device)
