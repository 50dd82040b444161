"""AudoFormer's adaptation: information maximisation, consistent pseudo-labels and CMK-MMD (Equation 11)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.centroids import CentroidLabeller
from audoformer.core.features import one_hot
from audoformer.core.outputs import Outputs
from audoformer.data.sampling import Stream, generator
from audoformer.data.transfer import to_device
from audoformer.models.head_update import refit
from audoformer.training.methods.base import Adaptation, Step
from audoformer.training.methods.losses import information_maximisation, mean_of
from audoformer_kernels import cmk_mmd

_VOTERS = 5


class AudoFormerMethod(Adaptation):
    name = "audoformer"
    title = "AudoFormer"
    _reads = (
        *("alpha", "beta", "adm_loss", "distil_epochs", "easy_samples"),
        *("pseudo_labels", "class_shares", "refit", "centroid_momentum", "neighbours", "temperature", "knn"),
        *("guide", "labels", "unknown"),
    )

    targets: Tensor
    """[N, classes], given before the start: the `Adapter`'s soft labels; all 0 for an unknown image."""
    class_prior: Tensor
    """Likewise."""

    def start(self) -> None:
        self.centroids: dict[str, Tensor] = {}

    def refresh(self, epoch: int, bank: Outputs) -> dict[str, float]:
        settings = self.settings
        centroids = CentroidLabeller(
            settings.centroid_momentum,
            settings.neighbours or _VOTERS,
            settings.temperature,
            "reference" if settings.reference else settings.knn,
            self.centroids,
        )
        if settings.pseudo_labels == "centroids":
            self.labels, self.easy = centroids(bank)
            if settings.refit:
                refit(self.model, bank, self.targets_of(slice(None)))
        else:
            self.labels = self.targets.argmax(dim=1).where(self.targets.any(dim=1), -1)
            self.easy = self.labels == centroids.second_opinion(bank)
        self.easy_rows = self.easy.nonzero()[:, 0]
        return {"easy_share": len(self.easy_rows) / len(self.labels)}

    def losses(self, step: Step) -> dict[str, Tensor]:
        settings, labels = self.settings, self.labels[step.indices]
        easy = self._easy_sample(step) if settings.beta else None  # before `forward` writes to the bank
        outputs, targets = step.forward(), self.targets_of(step.indices)
        known = labels >= 0 if settings.unknown else None
        heads = [outputs.logits, outputs.auxiliary[1]] if settings.adm_loss else [outputs.logits]
        entropies = torch.stack([F.cross_entropy(logits, targets, reduction="none") for logits in heads])
        terms = {
            "im": information_maximisation(outputs.logits, self.class_prior, known),
            "cst": mean_of(entropies.sum(dim=0), known),
        }
        loss = terms["im"] + settings.alpha * terms["cst"]
        if easy:
            hard = F.normalize(outputs.features), labels.where(~self.easy[step.indices], -1)
            terms["cmk"] = cmk_mmd(*hard, *easy, backend="reference" if settings.reference else "auto")
            loss = loss + settings.beta * terms["cmk"]
        return {"loss": loss, **terms}

    def targets_of(self, rows: Tensor | slice) -> Tensor:
        if self.settings.pseudo_labels == "centroids":
            return one_hot(self.labels[rows], len(self.model.classes))
        return self.targets[rows]

    def _easy_sample(self, step: Step) -> tuple[Tensor, Tensor]:
        random, count = generator(self.settings.seed, Stream.STEP, step.number), len(self.easy_rows)
        drawn = random.choice(count, min(self.settings.easy_samples, count), replace=False)
        rows = self.easy_rows[to_device(torch.from_numpy(drawn), self.device)]
        return step.bank.features[rows], self.labels[rows]
