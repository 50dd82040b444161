"""What a method tells the loop: what it freezes, what it does at a refresh, and what its loss is."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor, nn

from audoformer.model.network import AudoFormer, Outputs
from audoformer.settings import Settings

Observe = Callable[[], Outputs]
"""The model's outputs for the method's `watched` images, in eval mode and without augmentation."""


class Method(ABC):
    trained: Tensor
    """Indices of the images to train on."""
    watched: Tensor
    epochs: int

    def __init__(self, model: AudoFormer, settings: Settings, device: torch.device) -> None:
        self.model = model
        self.settings = settings
        self.device = device
        self.backends: dict[str, str] = {}
        """The back ends of the ops that have run."""

    def frozen(self) -> list[nn.Module]:
        """Modules that keep their weights and their BatchNorm statistics."""
        return []

    @abstractmethod
    def refresh(self, epoch: int, observe: Observe) -> dict[str, float]:
        """Called before each epoch. Returns figures for the log."""

    @abstractmethod
    def losses(self, outputs: Outputs, indices: Tensor) -> dict[str, Tensor]:
        """The scalar to minimise, as "loss", and its terms for the log. Must not wait for the device."""

    def finish(self, observe: Observe) -> Outputs:
        """Leave the model as it is to be saved, and return its outputs."""
        return observe()


class Adaptation(Method):
    """A method for the target images. It is told how many there are, and never their labels."""

    def __init__(self, model: AudoFormer, settings: Settings, device: torch.device, count: int) -> None:
        super().__init__(model, settings, device)
        self.trained = self.watched = torch.arange(count)
        self.epochs = settings.epochs
