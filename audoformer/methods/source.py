"""The source stage: supervised training, with the classifier distilled into the ADM."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from audoformer.data.sampling import split_by_class
from audoformer.methods.base import Method, Observe, Step
from audoformer.methods.losses import both_cross_entropies, self_distillation
from audoformer.model.network import AudoFormer, Outputs
from audoformer.settings import Settings


class SourceTraining(Method):
    """Keeps the epoch that does best on the held-out images; of equals, the latest."""

    def __init__(self, model: AudoFormer, settings: Settings, device: torch.device, labels: Tensor) -> None:
        super().__init__(model, settings, device)
        self.trained, self.watched = split_by_class(labels, settings.holdout, settings.seed)
        self.epochs = settings.source_epochs
        self.uses_adm = model.has_adm
        self._labels = labels.to(device)
        self._best_accuracy = -1.0

    def frozen(self) -> list[nn.Module]:
        return [] if self.uses_adm else [self.model.adm]

    def refresh(self, epoch: int, observe: Observe) -> dict[str, float]:
        return self._keep_if_best(observe()) if epoch > 0 and len(self.watched) else {}

    def losses(self, step: Step) -> dict[str, Tensor]:
        return self.supervised_losses(step.forward(), self._labels[step.indices])

    def supervised_losses(self, outputs: Outputs, labels: Tensor) -> dict[str, Tensor]:
        smoothing = self.settings.label_smoothing
        if not self.uses_adm:
            return {"loss": F.cross_entropy(outputs.logits, labels, label_smoothing=smoothing)}
        supervised, distillation = (
            both_cross_entropies(outputs, labels, smoothing),
            self_distillation(outputs),
        )
        return {"loss": supervised + distillation, "ce": supervised, "kd": distillation}

    def finish(self, observe: Observe) -> Outputs:
        if not len(self.watched):
            return observe()
        self._keep_if_best(observe())
        self.model.load_state_dict(self._best_state, strict=False)
        return self._best_outputs

    def _keep_if_best(self, outputs: Outputs) -> dict[str, float]:
        truth = self._labels[self.watched]
        accuracy, adm_accuracy = (
            100 * (logits.argmax(dim=1) == truth).double().mean().item()
            for logits in (outputs.logits, outputs.aux_logits)
        )
        if accuracy >= self._best_accuracy:
            fixed = {name for name, weight in self.model.named_parameters() if not weight.requires_grad}
            state = self.model.state_dict()
            self._best_state = {key: state[key].to("cpu", copy=True) for key in state.keys() - fixed}
            self._best_accuracy, self._best_outputs = accuracy, outputs
        return {"holdout_accuracy": accuracy} | (
            {"holdout_adm_accuracy": adm_accuracy} if self.uses_adm else {}
        )
