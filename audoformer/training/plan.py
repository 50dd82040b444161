"""One phase of training: a method, and what the loop is to do with it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from audoformer.core.outputs import Outputs
from audoformer.models.network import AdmUse, AudoFormer
from audoformer.settings import Settings
from audoformer.training.methods.base import Method
from audoformer.training.methods.source import Observe

LONGEST_MOVE = 0.5
STOP = "stopped"
"""Among the figures of a validation, it ends the training."""


@dataclass
class Plan:
    method: Method
    model: AudoFormer
    settings: Settings
    epochs: int
    train_indices: Tensor
    eval_indices: Tensor
    """The images whose outputs are noted at the start, and which fill an adaptation's bank."""
    adm_use: AdmUse = "never"
    first_move: float | None = None
    """The share of their spread by which the first step is to move the embeddings. None takes `lr`."""
    first_outputs: Outputs | None = None
    """For the `eval_indices`, if they are known already."""
    validate: Callable[[int, Observe], dict[str, Any]] | None = None
    """Called before each epoch, with its number. Returns figures for the log."""
    describe: Callable[[Outputs], dict[str, Any]] | None = None
    """More figures, from the bank."""
