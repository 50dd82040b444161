"""AaD (Yang et al., 2022): attract an image's prediction to its neighbours', and disperse the batch's."""

from torch import Tensor

from audoformer.training.methods.banks import neighbours_probs
from audoformer.training.methods.base import Adaptation, Step

_NEIGHBOURS = 3


class AttractAndDisperse(Adaptation):
    name = "aad"
    title = "AaD"
    _reads = ("neighbours",)

    def losses(self, step: Step) -> dict[str, Tensor]:
        probs = step.forward().logits.softmax(dim=1)
        near = neighbours_probs(
            step.bank, step.indices, self.settings.neighbours or _NEIGHBOURS, self.settings.reference
        )
        attraction = (probs * near.sum(dim=1)).sum(dim=1).mean()
        overlap = (probs * (probs.sum(dim=0) - probs)).sum(dim=1).mean()
        loss = overlap / (1 + 10 * step.progress) - attraction
        return {"loss": loss, "attraction": attraction, "overlap": overlap}
