"""SHOT (Liang et al., 2020): information maximisation, and centroid labels in the classifier's space."""

from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from audoformer.core.centroids import assign_to_centroids
from audoformer.core.outputs import Outputs
from audoformer.training.methods.base import Adaptation, Step
from audoformer.training.methods.losses import information_maximisation


class Shot(Adaptation):
    name = "shot"
    title = "SHOT"
    _reads: ClassVar[tuple[str, ...]] = ("alpha",)

    def refresh(self, epoch: int, bank: Outputs) -> dict[str, float]:
        # SHOT weighs an image by its class probability, which is exp() of the log-softmax.
        self.labels, _ = assign_to_centroids(bank.features, bank.logits.log_softmax(dim=1))
        return {}

    def losses(self, step: Step) -> dict[str, Tensor]:
        return self.shot_losses(step.forward(), step.indices)

    def shot_losses(self, outputs: Outputs, indices: Tensor) -> dict[str, Tensor]:
        im = information_maximisation(outputs.logits)
        ce = F.cross_entropy(outputs.logits, self.labels[indices])
        return {"loss": im + self.settings.alpha * ce, "im": im, "ce": ce}
