"""AaD (Yang et al., 2022): attract an image's prediction to its neighbours', and disperse the batch's."""

from torch import Tensor

from audoformer.methods.shared.banks import neighbours_probs, write_rows
from audoformer.methods.shared.base import Adaptation, Observe, Step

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
        probs = outputs.logits.softmax(dim=1)
        k = self.settings.neighbours or _NEIGHBOURS
        near = neighbours_probs(self.banks, step.indices, k, self.settings.reference)
        attraction = (probs * near.sum(dim=1)).sum(dim=1).mean()
        overlap = (probs * (probs.sum(dim=0) - probs)).sum(dim=1).mean()
        loss = overlap / (1 + 10 * step.progress) - attraction
        return {"loss": loss, "attraction": attraction, "overlap": overlap}
