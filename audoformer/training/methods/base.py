"""What the trainer trains towards. `Adaptation` and `Step` are public, so nothing of theirs can go."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from audoformer.core.outputs import Outputs
from audoformer.models.network import AudoFormer


@dataclass(frozen=True)
class Step:
    """One whole batch, however many processes share it."""

    forward: Callable[..., Outputs]
    """`forward()` gives the batch's `logits`, `features` and `embeddings`, and `forward(images)` those of as
    many other images."""
    pixels: Callable[[], Tensor]
    """The batch's images as the model takes them, for a method that sets `needs_pixels`."""
    indices: Tensor
    """Which of the target images these are."""
    bank: Outputs
    """Every image's latest outputs, with `features` at unit length. `forward()` writes the batch's rows."""
    number: int
    """How many steps came before this one."""
    progress: float
    """Their share of all steps."""


class Method(ABC):
    model: AudoFormer
    """A torch module with a `backbone`, a `neck` (which may be empty), a `classifier` and `classes`."""
    settings: Any
    """The run's settings and the method's own, as attributes."""
    device: torch.device
    needs_pixels: ClassVar[bool] = False
    """Whether it calls `step.pixels()`, which rules out cached views."""

    def start(self) -> None:
        """Called once before training, in a resumed run too.

        Choose here what trains, with `requires_grad_`: all but the classifier does at first. Modules and
        parameters that are put on `self` here train beside the model, and are not saved with it.
        """
        return

    @abstractmethod
    def losses(self, step: Step) -> Mapping[str, Tensor] | Tensor | None:
        """The scalar to minimise: alone, or as "loss" among further terms for the log.

        A method that takes no gradient returns None, or terms that have none.
        """


class Adaptation(Method):
    """A source-free adaptation method. A subclass needs a `name`, a `title` and `losses`.

    Give it as `method=TheClass` or `--method module:TheClass`. It never sees the target's labels. The
    tensors, numbers and modules that it keeps on `self` are checkpointed, and the global random generators
    are seeded for each call, so it resumes exactly and agrees with itself across processes.
    """

    name: ClassVar[str]
    """For the names of folders."""
    title: ClassVar[str]
    """For tables."""
    own_settings: ClassVar[Mapping[str, bool | int | float | str]] = {}
    """Names and defaults. Each becomes a flag, a config key, a keyword and an axis for sweeps."""
    _reads: ClassVar[tuple[str, ...]] = ()
    """For a built-in method: the general settings that it reads, and some other method does not."""

    def refresh(self, epoch: int, bank: Outputs) -> Mapping[str, float] | None:
        """Called before each epoch with a copy of the bank. May return figures for the log."""
        return None
