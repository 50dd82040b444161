"""Information maximisation alone."""

from torch import Tensor

from audoformer.methods.shared.banks import write_rows
from audoformer.methods.shared.base import Adaptation, Observe, Step
from audoformer.methods.shared.losses import information_maximisation


class InformationMaximisation(Adaptation):
    name = "im"
    title = "IM"
    reads = ("live_banks",)

    def refresh(self, epoch: int, observe: Observe) -> dict[str, float]:
        self.fill_banks(epoch, observe)  # for the health figures alone
        return {}

    def losses(self, step: Step) -> dict[str, Tensor]:
        outputs = step.forward()
        write_rows(self.banks, step.indices, outputs)
        return {"loss": information_maximisation(outputs.logits)}
