"""The source stage: supervised training, with the classifier distilled into the ADM."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.outputs import Outputs
from audoformer.data.sampling import split_by_class
from audoformer.models.head_update import fit_afresh
from audoformer.models.network import AudoFormer
from audoformer.settings import Settings
from audoformer.training.methods.base import Method, Step
from audoformer.training.methods.losses import both_cross_entropies, self_distillation

Observe = Callable[[Tensor], Outputs]
"""The model's outputs for these images, in eval mode and without augmentation."""


class SourceTraining(Method):
    """Keeps the epoch that does best on the held-out images; of equals, the latest.

    Unless a rate is given, the first of the candidates is a linear probe on the untrained backbone.
    """

    best_outputs: Outputs | None = None

    def __init__(self, model: AudoFormer, settings: Settings, labels: Tensor) -> None:
        self.model, self.labels = model, labels
        self.trained_on, self.held_out = split_by_class(labels, settings.holdout, settings.seed)

    def start(self) -> None:
        self.labels, width = self.labels.to(self.device), self.model.backbone.embedding_width
        self.embeddings = torch.zeros(
            len(self.labels) * self.settings.source_refit, width, device=self.device
        )
        """Each image's, from its latest step."""

    def losses(self, step: Step) -> dict[str, Tensor]:
        outputs = step.forward()
        if self.settings.source_refit:
            self.embeddings.index_copy_(0, step.indices, outputs.embeddings.detach())
        return self.supervised_losses(outputs, self.labels[step.indices])

    def supervised_losses(self, outputs: Outputs, labels: Tensor) -> dict[str, Tensor]:
        smoothing = self.settings.label_smoothing
        if self.model.adm is None:
            return {"loss": F.cross_entropy(outputs.logits, labels, label_smoothing=smoothing)}
        supervised, distillation = (
            both_cross_entropies(outputs, labels, smoothing),
            self_distillation(outputs),
        )
        return {"loss": supervised + distillation, "ce": supervised, "kd": distillation}

    def finish(self, observe: Observe) -> Outputs:
        """Leave the model as it is to be saved, and return its outputs for the held-out images."""
        self.validate(observe)
        if self.best_outputs is None:
            return observe(self.held_out)
        self.model.load_state_dict(self.best_state, strict=False)
        return self.best_outputs

    def probe(self, observe: Observe) -> dict[str, float]:
        """Before any step. A fitted head also spares the backbone the gradients of a random one."""
        self.embeddings[self.trained_on] = observe(self.trained_on).embeddings
        return self.validate(observe)

    def validate(self, observe: Observe) -> dict[str, float]:
        if self.settings.source_refit:
            classes, smoothing = len(self.model.classes), self.settings.label_smoothing
            targets = F.one_hot(self.labels[self.trained_on], classes) * (1 - smoothing) + smoothing / classes
            fit_afresh(self.model, self.embeddings[self.trained_on], targets)
        if not len(self.held_out):
            return {}
        outputs = observe(self.held_out)
        figures = {"holdout_accuracy": self._accuracy(outputs.logits)}
        if outputs.aux_logits is not None:
            figures["holdout_adm_accuracy"] = self._accuracy(outputs.aux_logits)
        if self.best_outputs is None or figures["holdout_accuracy"] >= self._accuracy(
            self.best_outputs.logits
        ):
            self.best_state = {
                key: value.to("cpu", copy=True) for key, value in self.model.changing_state().items()
            }
            self.best_outputs = outputs
        return figures

    def _accuracy(self, logits: Tensor) -> float:
        return 100 * (logits.argmax(dim=1) == self.labels[self.held_out]).cpu().double().mean().item()
