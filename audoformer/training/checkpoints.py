"""When the trainer's state is saved, and how it becomes named tensors."""

import time
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from audoformer.core.outputs import Outputs
from audoformer.runs.folder import RunFolder
from audoformer.runtime.launch import is_writer

_SHARE_OF_TIME = 0.05
_CHEAP_SECONDS = 0.25


class Trigger(Enum):
    """An occasion for a checkpoint. Its value is the seconds that must have passed since the last one."""

    NOW = -1
    EPOCH = 0
    STEP = 60


class CheckpointSchedule:
    """Skips checkpoints, so that writing them takes no more than a twentieth of a run's time."""

    def __init__(self, is_written: Callable[[float | None], bool]) -> None:
        """`is_written(seconds)` waits so long for the last checkpoint, and says whether it is on the disk."""
        self._is_written = is_written
        self._begun_at = self._saved_at = time.perf_counter()

    def is_due(self, trigger: Trigger) -> bool:
        if trigger is Trigger.NOW:
            return self._is_written(None)
        since_begun = time.perf_counter() - self._begun_at
        if since_begun < trigger.value or not self._is_written(max(_CHEAP_SECONDS - since_begun, 0)):
            return False
        cost = self._saved_at - self._begun_at
        return time.perf_counter() - self._saved_at >= (cost - _CHEAP_SECONDS) / _SHARE_OF_TIME

    def begin(self) -> Callable[[], None]:
        """Note that a checkpoint is being written. Returns the function to call once it is saved."""
        self._begun_at = time.perf_counter()

        def note_saved() -> None:
            self._saved_at = time.perf_counter()

        return note_saved


class Checkpoints:
    """The checkpoints of one training, in a run's folder.

    Args:
        facts: gives what the run stores beside the tensors, such as its inputs.
        phase: the training's number in its run. Distilling an ADM comes before the adaptation that needs it.
        resumed: the state to go on from, if the run stopped in this phase.
    """

    def __init__(
        self,
        folder: RunFolder,
        facts: Callable[[], Mapping[str, Any]],
        phase: int = 0,
        resumed: dict[str, Tensor] | None = None,
    ) -> None:
        self._folder = folder
        self._facts = facts
        self._phase = phase
        self._resumed = resumed
        self._schedule = CheckpointSchedule(folder.background.is_idle)

    def state_to_resume(self) -> dict[str, Tensor] | None:
        """It is handed over once, so that its memory is freed for training."""
        state, self._resumed = self._resumed, None
        return state

    def is_due(self, trigger: Trigger) -> bool:
        return is_writer() and self._schedule.is_due(trigger)

    def save(self, state: Callable[[], Mapping[str, Tensor]], step: int) -> None:
        """Training waits only while the state is copied to the host."""
        note_saved = self._schedule.begin()
        copies = {name: tensor.detach().to("cpu", copy=True) for name, tensor in state().items()}
        self._folder.save_checkpoint(copies, {**self._facts(), "phase": self._phase, "step": step})
        self._folder.background.start(note_saved)


def flattened(value: Any, path: str = "") -> dict[str, Tensor]:
    """The tensors in nested dicts and `Outputs`, under names such as `bank/logits`. None is left out."""
    if value is None:
        return {}
    if isinstance(value, Tensor):
        return {path: value}
    parts = value._asdict() if isinstance(value, Outputs) else value
    tensors: dict[str, Tensor] = {}
    for key, part in parts.items():
        tensors |= flattened(part, f"{path}/{key}" if path else key)
    return tensors


def nested(state: Mapping[str, Tensor], device: torch.device) -> Any:
    """The value that `flattened` was given, with its tensors on the device."""
    if "" in state:
        tensor = state[""]
        # mps has no float64, so such a tensor was on the host when it was saved.
        return tensor if device.type == "mps" and tensor.dtype == torch.float64 else tensor.to(device)
    groups: dict[str, dict[str, Tensor]] = {}
    for name, tensor in state.items():
        key, _, rest = name.partition("/")
        groups.setdefault(key, {})[rest] = tensor
    parts = {key: nested(group, device) for key, group in groups.items()}
    if {"features", "logits", "embeddings"} <= parts.keys() <= set(Outputs._fields):
        return Outputs._make(parts.get(field) for field in Outputs._fields)
    return parts
