"""Self-training: confident labels from plain views of the images, learnt on strong views.

Only the scales and offsets of the normalisation layers train. They are few, so a few hundred images can
correct how the model sees them, and can hardly erase what it knows.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.outputs import Outputs
from audoformer.data.views import relit, turned_and_zoomed
from audoformer.models.normalisation import scales_and_offsets
from audoformer.training.methods.base import Adaptation, Step
from audoformer.training.methods.losses import mean_of


class SelfTraining(Adaptation):
    """A step of the default adaptation. It has no `name`, so --method does not offer it."""

    needs_pixels = True

    def __init__(self, label: Callable[[Outputs], Tensor]) -> None:
        """`label` gives each image's class from the model's outputs, or -1 where it is not confident."""
        self._label = label

    def start(self) -> None:
        trained = scales_and_offsets(self.model.backbone)
        self.model.requires_grad_(False)
        self.model.neck.eval()
        for weight in trained:
            weight.requires_grad_(True)

    def refresh(self, epoch: int, bank: Outputs) -> dict[str, float]:
        self.labels = self._label(bank)
        return {"confident_share": float((self.labels >= 0).float().mean())}

    def losses(self, step: Step) -> Tensor:
        with torch.no_grad():
            views = relit(turned_and_zoomed(step.pixels()))
        labels = self.labels[step.indices]
        entropies = F.cross_entropy(step.forward(views).logits, labels.clamp(min=0), reduction="none")
        return mean_of(entropies, labels >= 0)
