"""Give a model an ADM from the target images alone: Equation 4 needs no labels."""

import torch
from torch import Tensor, nn

from audoformer.methods.shared.base import Method, Step
from audoformer.methods.shared.losses import self_distillation
from audoformer.model.network import AudoFormer
from audoformer.settings import Settings


class Distillation(Method):
    """Trains the ADM alone, so the model's predictions stay as they are."""

    def __init__(self, model: AudoFormer, settings: Settings, device: torch.device, count: int) -> None:
        super().__init__(model, settings, device)
        self.adm_use = "always"
        self.train_indices, self.eval_indices = torch.arange(count), torch.arange(0)
        self.epochs = settings.distil_epochs

    def frozen(self) -> list[nn.Module | None]:
        return [module for module in self.model.children() if module is not self.model.adm]

    def losses(self, step: Step) -> dict[str, Tensor]:
        return {"loss": self_distillation(step.forward())}
