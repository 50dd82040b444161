"""The source stage: supervised training, with the classifier distilled into the ADM."""

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.outputs import Outputs
from audoformer.data.sampling import split_by_class
from audoformer.methods.shared.base import Method, Observe, Step
from audoformer.methods.shared.losses import both_cross_entropies, self_distillation
from audoformer.model.head_update import fit_afresh
from audoformer.model.network import AudoFormer
from audoformer.settings import Settings


class SourceTraining(Method):
    """Keeps the epoch that does best on the held-out images; of equals, the latest."""

    state_names = ("embeddings", "best_state", "best_outputs")
    best_outputs: Outputs | None = None

    def __init__(self, model: AudoFormer, settings: Settings, device: torch.device, labels: Tensor) -> None:
        super().__init__(model, settings, device)
        self.train_indices, self.eval_indices = split_by_class(labels, settings.holdout, settings.seed)
        self.epochs = settings.source_epochs
        self.adm_use = "never" if model.adm is None else "always"
        self._labels = labels.to(device)
        self.embeddings = torch.zeros(
            len(labels) * settings.source_refit, model.backbone.embedding_width, device=device
        )
        """Each image's, from its latest step."""

    def refresh(self, epoch: int, observe: Observe) -> dict[str, float]:
        return self._end_epoch(observe) if epoch > 0 else {}

    def losses(self, step: Step) -> dict[str, Tensor]:
        outputs = step.forward()
        if self.settings.source_refit:
            self.embeddings.index_copy_(0, step.indices, outputs.embeddings.detach())
        return self.supervised_losses(outputs, self._labels[step.indices])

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
        self._end_epoch(observe)
        if self.best_outputs is None:
            return observe()
        self.model.load_state_dict(self.best_state, strict=False)
        return self.best_outputs

    def _end_epoch(self, observe: Observe) -> dict[str, float]:
        if self.settings.source_refit:
            classes, smoothing = len(self.model.classes), self.settings.label_smoothing
            targets = (
                F.one_hot(self._labels[self.train_indices], classes) * (1 - smoothing) + smoothing / classes
            )
            fit_afresh(self.model, self.embeddings[self.train_indices], targets)
        if not len(self.eval_indices):
            return {}
        outputs = observe()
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
        return 100 * (logits.argmax(dim=1) == self._labels[self.eval_indices]).cpu().double().mean().item()
