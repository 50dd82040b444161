"""SHOT (Liang et al., 2020): information maximisation, and centroid labels in the classifier's space."""

import torch.nn.functional as F
from torch import Tensor

from audoformer.core.centroids import assign_to_centroids
from audoformer.core.outputs import Outputs
from audoformer.methods.shared.banks import write_rows
from audoformer.methods.shared.base import Adaptation, Observe, Step
from audoformer.methods.shared.losses import information_maximisation


class Shot(Adaptation):
    name = "shot"
    title = "SHOT"
    reads = ("alpha", "live_banks")
    state_names = ("banks", "labels")

    def refresh(self, epoch: int, observe: Observe) -> dict[str, float]:
        self.fill_banks(epoch, observe)
        # SHOT weighs an image by its class probability, which is exp() of the log-softmax.
        self.labels, _ = assign_to_centroids(self.banks.features, self.banks.logits.log_softmax(dim=1))
        return {}

    def losses(self, step: Step) -> dict[str, Tensor]:
        return self.shot_losses(step.forward(), step.indices)

    def shot_losses(self, outputs: Outputs, indices: Tensor) -> dict[str, Tensor]:
        write_rows(self.banks, indices, outputs)
        im = information_maximisation(outputs.logits)
        ce = F.cross_entropy(outputs.logits, self.labels[indices])
        return {"loss": im + self.settings.alpha * ce, "im": im, "ce": ce}
