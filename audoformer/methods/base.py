"""What a method tells the loop: what it freezes, what it does at a refresh, and what its loss is."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from audoformer.data.sampling import Stream, generator
from audoformer.methods.banks import as_bank_rows
from audoformer.model.network import AdmUse, AudoFormer, Outputs
from audoformer.settings import Settings

if TYPE_CHECKING:
    from audoformer.methods.source import SourceTraining

Observe = Callable[[], Outputs]
"""The model's outputs for the method's `watched` images, in eval mode and without augmentation."""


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


class Method(ABC):
    needs_pixels: ClassVar[bool] = False
    """Whether it makes images of its own, which rules out cached views."""
    remembered: ClassVar[tuple[str, ...]] = ()
    """The attributes that a checkpoint must hold: tensors, `Outputs` or dicts of tensors."""
    adm_use: AdmUse = "never"
    trained: Tensor
    """Indices of the images to train on."""
    watched: Tensor
    epochs: int

    def __init__(self, model: AudoFormer, settings: Settings, device: torch.device) -> None:
        self.model = model
        self.settings = settings
        self.device = device
        self.backends: dict[str, str] = {}
        """The back ends of the ops that it runs."""
        self.own_parameters: list[nn.Parameter] = []
        """Trained beside the model's, and not saved."""

    def frozen(self) -> list[nn.Module]:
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
    source_stage: ClassVar["type[SourceTraining] | None"] = None
    """Its own source stage, if the usual one will not do."""
    remembered: ClassVar[tuple[str, ...]] = ("banks",)
    tests_shares = False
    """Whether it checks that the images fit equal shares before it assumes them."""
    banks: Outputs

    def __init__(self, model: AudoFormer, settings: Settings, device: torch.device, count: int) -> None:
        super().__init__(model, settings, device)
        self.trained = self.watched = torch.arange(count)
        self.epochs = settings.epochs

    @property
    def assumption(self) -> str:
        """What it takes the class shares to be: "equal", "estimated" or "stated"."""
        return "equal"

    def frozen(self) -> list[nn.Module]:
        return [self.model.classifier, self.model.adm, self.model.masks]

    def fill_banks(self, epoch: int, observe: Observe) -> None:
        """From a pass over the images, unless the steps have kept them current."""
        if epoch == 0 or not self.settings.live_banks:
            self.banks = as_bank_rows(observe())
