"""G-SFDA (Yang et al., 2021): agree with the nearest images, while masks protect the source's channels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.outputs import Outputs
from audoformer.data.sampling import Stream, generator
from audoformer.models.network import AudoFormer, DomainMasks
from audoformer.settings import Settings
from audoformer.training.methods.banks import neighbours_probs
from audoformer.training.methods.base import Adaptation, Step
from audoformer.training.methods.losses import entropy_of_mean
from audoformer.training.methods.source import SourceTraining

_NEIGHBOURS = 2
_SPARSITY_WEIGHT = 0.75
_FLOOR = 1e-12


class MaskedSourceTraining(SourceTraining):
    """Learns a mask for each domain. The source images must be classified well through either."""

    def __init__(self, model: AudoFormer, settings: Settings, labels: Tensor) -> None:
        super().__init__(model, settings, labels)
        model.masks = masks = self.masks = DomainMasks()
        drawn = generator(settings.seed, Stream.METHOD).standard_normal(masks.embeddings.shape)
        masks.embeddings.data.copy_(torch.from_numpy(drawn))

    def supervised_losses(self, outputs: Outputs, labels: Tensor) -> dict[str, Tensor]:
        terms = super().supervised_losses(outputs, labels)
        source, target = self.masks.gates()
        logits = self.model.classifier(outputs.features * source)
        masked = F.cross_entropy(logits, labels, label_smoothing=self.settings.label_smoothing)
        # The target's mask pays only for channels that the source's leaves free, so the two share the rest.
        free = 1 - source.detach()
        sparsity = source.mean() + (target * free).sum() / free.sum().clamp(min=1)
        loss = terms["loss"] + masked + _SPARSITY_WEIGHT * sparsity
        return terms | {"loss": loss, "masked_ce": masked, "sparsity": sparsity}


class Gsfda(Adaptation):
    name = "gsfda"
    title = "G-SFDA"
    _reads = ("neighbours",)

    def losses(self, step: Step) -> dict[str, Tensor]:
        outputs = step.forward()
        near = neighbours_probs(
            step.bank, step.indices, self.settings.neighbours or _NEIGHBOURS, self.settings.reference
        )
        agreement = (near * outputs.logits.softmax(dim=1)[:, None]).sum(dim=2)
        clustering = -agreement.clamp(min=_FLOOR).log().sum(dim=1).mean()
        diversity = entropy_of_mean(outputs.logits)
        return {"loss": clustering - diversity, "clustering": clustering, "diversity": diversity}

    def start(self) -> None:
        """The classifier trains too, but the source's channels are protected."""
        assert isinstance(self.model.masks, DomainMasks)
        self.model.classifier.requires_grad_(True)
        free = 1 - self.model.masks.gates()[0].detach()
        for weight in self.model.neck.parameters():
            weight.register_hook(free.view(-1, *[1] * (weight.ndim - 1)).mul)
        self.model.classifier.get_parameter("direction").register_hook(free.mul)
