"""AaD (Yang et al., 2022): attract an image's prediction to its neighbours', and disperse the batch's."""

from torch import Tensor

from audoformer.methods.banks import neighbours_chances, write_rows
from audoformer.methods.base import Adaptation, Observe, Step

_NEIGHBOURS = 3


class AttractAndDisperse(Adaptation):
    name = "aad"
    title = "AaD"
    reads = ("neighbours", "live_banks")

    def refresh(self, epoch: int, observe: Observe) -> dict[str, float]:
        self.fill_banks(epoch, observe)
        return {}

    def losses(self, step: Step) -> dict[str, Tensor]:
        outputs = step.forward()
        write_rows(self.banks, step.indices, outputs)
        chances = outputs.logits.softmax(dim=1)
        near = neighbours_chances(self.banks, step.indices, self.settings.neighbours or _NEIGHBOURS)
        attraction = (chances * near.sum(dim=1)).sum(dim=1).mean()
        overlap = (chances * (chances.sum(dim=0) - chances)).sum(dim=1).mean()
        loss = overlap / (1 + 10 * step.progress) - attraction
        return {"loss": loss, "attraction": attraction, "overlap": overlap}
