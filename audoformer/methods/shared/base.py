"""What a method tells the loop: what it freezes, what it does at a refresh, and what its loss is."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from audoformer.core import health
from audoformer.core.outputs import Outputs
from audoformer.core.unknown import Detector
from audoformer.data.sampling import Stream, generator
from audoformer.methods.shared.banks import as_bank_rows
from audoformer.model.network import AdmUse, AudoFormer
from audoformer.settings import Settings

Observe = Callable[[], Outputs]
"""The model's outputs for the method's `eval_indices`, in eval mode and without augmentation."""


class Step(NamedTuple):
    """One whole batch, however many processes share it."""

    indices: Tensor
    progress: float
    """The share of all steps that came before this one."""
    forward: Callable[..., Outputs]
    """`forward()` runs the model on the batch, and `forward(images)` on as many other images."""
    pixels: Callable[[], Tensor]
    """The batch's images, for a method that `needs_pixels`."""
    number: int = 0
    """How many steps came before this one."""


class Conclusion(NamedTuple):
    """What a method makes of its own work."""

    health: dict[str, Any]
    warnings: list[str]
    labels: Tensor | None = None
    """Its last labels, from all the evidence together."""
    detector: Detector | None = None
    memory: dict[str, Tensor] | None = None


class Method(ABC):
    needs_pixels: ClassVar[bool] = False
    """Whether it makes images of its own, which rules out cached views."""
    state_names: ClassVar[tuple[str, ...]] = ()
    """The attributes that a checkpoint must hold: tensors, `Outputs` or dicts of tensors."""
    adm_use: AdmUse = "never"
    train_indices: Tensor
    """Indices of the images to train on."""
    eval_indices: Tensor
    epochs: int

    def __init__(self, model: AudoFormer, settings: Settings, device: torch.device) -> None:
        self.model = model
        self.settings = settings
        self.device = device
        self.backends: dict[str, str] = {}
        """The back ends of the ops that it runs."""
        self.own_parameters: list[nn.Parameter] = []
        """Trained beside the model's, and not saved."""

    def frozen(self) -> list[nn.Module | None]:
        """Modules that keep their weights and their BatchNorm statistics."""
        return []

    def start(self) -> None:
        """Called once the model is on its device, in a resumed run too."""
        return

    def draws(self, step: Step) -> np.random.Generator:
        """This step's random numbers. They follow from the seed, so a checkpoint need not hold them."""
        return generator(self.settings.seed, Stream.STEP, step.number)

    def refresh(self, epoch: int, observe: Observe) -> dict[str, float]:
        """Called before each epoch. Returns figures for the log."""
        return {}

    @abstractmethod
    def losses(self, step: Step) -> dict[str, Tensor]:
        """The scalar to minimise, as "loss", and its terms for the log. Must not wait for the device."""

    def finish(self, observe: Observe) -> Outputs:
        """Leave the model as it is to be saved, and return its outputs."""
        return observe()


class Adaptation(Method):
    """A method for the target images. It is told how many there are, and never their labels."""

    name: ClassVar[str]
    """For --method."""
    title: ClassVar[str]
    """For tables."""
    reads: ClassVar[tuple[str, ...]] = ()
    """The settings that it reads and some other method does not."""
    source_stage: ClassVar[type[Method] | None] = None
    """Its own source stage, if the usual one will not do. It is given the source's labels."""
    state_names: ClassVar[tuple[str, ...]] = ("banks",)
    needs_adm = False
    """Whether a model that has no ADM must first be given one."""
    banks: Outputs

    def __init__(self, model: AudoFormer, settings: Settings, device: torch.device, count: int) -> None:
        super().__init__(model, settings, device)
        self.train_indices = self.eval_indices = torch.arange(count)
        self.epochs = settings.epochs
        self.evidence: dict[str, Tensor] = {}
        """The optional fields of `Evidence` that the user gave, on the device, a row for each image."""
        self.unknown = False
        """Whether some images may be of no class."""
        self.memory: dict[str, Tensor] | None = None
        """What an earlier run from the same original model concluded with."""

    def conclude(self, before: Outputs, after: Outputs) -> Conclusion:
        """Called after `finish`, with the outputs from before any training and from after it."""
        findings, warning = health.examine(before, after, "equal")
        return Conclusion(findings, [warning] if warning else [])

    def frozen(self) -> list[nn.Module | None]:
        return [self.model.classifier, self.model.adm, self.model.masks]

    def fill_banks(self, epoch: int, observe: Observe) -> None:
        """From a pass over the images, unless the steps have kept them current."""
        if epoch == 0 or not self.settings.live_banks:
            self.banks = as_bank_rows(observe())
