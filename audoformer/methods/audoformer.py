"""AudoFormer's adaptation: information maximisation, consistent pseudo-labels and CMK-MMD (Equation 11)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.data.sampling import Stream, generator
from audoformer.data.transfer import to_device
from audoformer.errors import InputError
from audoformer.methods.banks import write_rows
from audoformer.methods.base import Adaptation, Observe, Step
from audoformer.methods.losses import both_cross_entropies, information_maximisation
from audoformer.methods.pseudo_labels import Labeller, PseudoLabels
from audoformer.model.network import AudoFormer
from audoformer.settings import Settings
from audoformer_kernels import cmk_mmd, knn, mmd

_NEIGHBOURS = 5


class AudoFormerMethod(Adaptation):
    name = "audoformer"
    title = "AudoFormer"
    uses_adm = True
    reads = (
        "alpha",
        "beta",
        "centroid_momentum",
        "neighbours",
        "temperature",
        "easy_samples",
        "knn",
        "live_banks",
    )
    pseudo: PseudoLabels

    def __init__(self, model: AudoFormer, settings: Settings, device: torch.device, count: int) -> None:
        super().__init__(model, settings, device, count)
        if not model.has_adm:
            raise InputError("This model was trained with --no-adm, and --method audoformer needs the ADM.")
        self.backends["knn"] = (
            "reference" if settings.reference else knn.resolve_backend(device, settings.knn)
        )
        if settings.beta:
            self.backends["mmd"] = "reference" if settings.reference else mmd.resolve_backend(device)
        self.labeller = Labeller(
            settings.centroid_momentum,
            settings.neighbours or _NEIGHBOURS,
            settings.temperature,
            self.backends["knn"],
        )

    def refresh(self, epoch: int, observe: Observe) -> dict[str, float]:
        self.fill_banks(epoch, observe)
        self.pseudo = self.labeller(self.banks)
        self._easy_rows = self.pseudo.easy.nonzero()[:, 0].cpu().numpy()
        self._random = generator(self.settings.seed, Stream.METHOD, epoch)
        return {"easy_share": len(self._easy_rows) / len(self.trained)}

    def losses(self, step: Step) -> dict[str, Tensor]:
        outputs, indices = step.forward(), step.indices
        labels = self.pseudo.labels[indices]
        terms = {"im": information_maximisation(outputs.logits), "cst": both_cross_entropies(outputs, labels)}
        loss = terms["im"] + self.settings.alpha * terms["cst"]
        if self.settings.beta:
            terms["cmk"] = self._alignment(outputs.features, labels.where(~self.pseudo.easy[indices], -1))
            loss = loss + self.settings.beta * terms["cmk"]
        write_rows(self.banks, indices, outputs)
        return {"loss": loss, **terms}

    def _alignment(self, features: Tensor, hard_labels: Tensor) -> Tensor:
        count = min(self.settings.easy_samples, len(self._easy_rows))
        drawn = torch.from_numpy(self._random.choice(self._easy_rows, count, replace=False))
        rows = to_device(drawn, self.device)
        return cmk_mmd(
            F.normalize(features),
            hard_labels,
            self.banks.features[rows],
            self.pseudo.labels[rows],
            backend=self.backends["mmd"],
        )
