"""Give a model an ADM from the target images alone: Equation 4 needs no labels."""

from torch import Tensor

from audoformer.training.methods.base import Method, Step
from audoformer.training.methods.losses import self_distillation


class Distillation(Method):
    """Trains the ADM alone, so the model's predictions stay as they are."""

    def start(self) -> None:
        for module in self.model.children():
            if module is not self.model.adm:
                module.eval().requires_grad_(False)

    def losses(self, step: Step) -> dict[str, Tensor]:
        return {"loss": self_distillation(step.forward())}
