"""Information maximisation alone."""

from torch import Tensor

from audoformer.training.methods.base import Adaptation, Step
from audoformer.training.methods.losses import information_maximisation


class InformationMaximisation(Adaptation):
    name = "im"
    title = "IM"

    def losses(self, step: Step) -> Tensor:
        return information_maximisation(step.forward().logits)
