"""The source stage: supervised training, with the classifier distilled into the ADM."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from audoformer.data.sampling import split_by_class
from audoformer.methods.base import Method, Observe, Step
from audoformer.methods.losses import both_cross_entropies, self_distillation
from audoformer.methods.refit import refit_head
from audoformer.model.network import AudoFormer, Outputs
from audoformer.settings import Settings


class SourceTraining(Method):
    """Keeps the epoch that does best on the held-out images; of equals, the latest."""

    remembered = ("tokens", "best_state", "best_outputs")
    best_outputs: Outputs | None = None

    def __init__(self, model: AudoFormer, settings: Settings, device: torch.device, labels: Tensor) -> None:
        super().__init__(model, settings, device)
        self.trained, self.watched = split_by_class(labels, settings.holdout, settings.seed)
        self.epochs = settings.source_epochs
        self.adm_use = "always" if model.has_adm else "never"
        self._labels = labels.to(device)
        self.tokens = torch.zeros(
            len(labels) * settings.source_refit, model.backbone.pooled_width, device=device
        )
        """Each image's, from its latest step."""

    def frozen(self) -> list[nn.Module]:
        return [] if self.model.has_adm else [self.model.adm]

    def refresh(self, epoch: int, observe: Observe) -> dict[str, float]:
        return self._end_epoch(observe) if epoch > 0 else {}

    def losses(self, step: Step) -> dict[str, Tensor]:
        outputs = step.forward()
        if self.settings.source_refit:
            self.tokens.index_copy_(0, step.indices, outputs.tokens.detach())
        return self.supervised_losses(outputs, self._labels[step.indices])

    def supervised_losses(self, outputs: Outputs, labels: Tensor) -> dict[str, Tensor]:
        smoothing = self.settings.label_smoothing
        if not self.model.has_adm:
            return {"loss": F.cross_entropy(outputs.logits, labels, label_smoothing=smoothing)}
        supervised, distillation = (
            both_cross_entropies(outputs, labels, smoothing),
            self_distillation(outputs),
        )
        return {"loss": supervised + distillation, "ce": supervised, "kd": distillation}

    def finish(self, observe: Observe) -> Outputs:
        self._end_epoch(observe)
        if self.best_outputs is None:
            return observe()
        self.model.load_state_dict(self.best_state, strict=False)
        return self.best_outputs

    def _end_epoch(self, observe: Observe) -> dict[str, float]:
        if self.settings.source_refit:
            classes, smoothing = len(self.model.classes), self.settings.label_smoothing
            targets = F.one_hot(self._labels[self.trained], classes) * (1 - smoothing) + smoothing / classes
            refit_head(self.model, self.tokens[self.trained], targets, afresh=True)
        if not len(self.watched):
            return {}
        outputs = observe()
        figures = {"holdout_accuracy": self._accuracy(outputs.logits)}
        if self.model.has_adm:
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
        return 100 * (logits.argmax(dim=1) == self._labels[self.watched]).double().mean().item()
