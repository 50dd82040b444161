"""AudoFormer's adaptation: information maximisation, consistent pseudo-labels and CMK-MMD (Equation 11)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.data.class_files import read_shares
from audoformer.data.transfer import to_device
from audoformer.methods.banks import as_bank_rows, write_rows
from audoformer.methods.base import Adaptation, Observe, Step
from audoformer.methods.graph import Graph
from audoformer.methods.graph_labels import cautious_chances, clustered_chances, fits_equal_shares, is_at_home
from audoformer.methods.losses import both_cross_entropies, information_maximisation
from audoformer.methods.pseudo_labels import Labeller
from audoformer.methods.refit import head_outputs, refit_head
from audoformer.model.network import AudoFormer, Outputs
from audoformer.settings import Settings
from audoformer_kernels import cmk_mmd, knn, mmd

_NEIGHBOURS = 5
_REFIT_SMOOTHING = 0.1


class AudoFormerMethod(Adaptation):
    name = "audoformer"
    title = "AudoFormer"
    reads = (
        "alpha",
        "beta",
        "pseudo_labels",
        "class_shares",
        "refit",
        "adm_loss",
        "distil_epochs",
        "centroid_momentum",
        "neighbours",
        "temperature",
        "easy_samples",
        "knn",
        "live_banks",
    )
    remembered = ("banks", "labels", "easy", "easy_rows", "shares", "first_logits", "settled", "centroids")
    first_logits: Tensor | None = None
    """The unadapted model's, kept where the shares are estimated: the labels then never stray from them."""
    settled: Tensor | None = None
    """The unadapted model's predictions, where it is at home on these images: they are then the labels."""

    def __init__(self, model: AudoFormer, settings: Settings, device: torch.device, count: int) -> None:
        super().__init__(model, settings, device, count)
        self.adm_use = "always" if settings.adm_loss else "in passes"
        self.backends["knn"] = (
            "reference" if settings.reference else knn.resolve_backend(device, settings.knn)
        )
        if settings.beta:
            self.backends["mmd"] = "reference" if settings.reference else mmd.resolve_backend(device)
        self.shares = read_shares(settings.class_shares, model.classes).to(device)
        self.tests_shares = settings.class_shares == "auto"
        self.centroids: dict[str, Tensor] = {}

    @property
    def assumption(self) -> str:
        if self.tests_shares:
            return "equal" if self.first_logits is None else "estimated"
        return "equal" if self.settings.class_shares == "equal" else "stated"

    def refresh(self, epoch: int, observe: Observe) -> dict[str, float]:
        self.fill_banks(epoch, observe)
        self._relabel(first=epoch == 0)
        return {"easy_share": len(self.easy_rows) / len(self.trained)}

    def losses(self, step: Step) -> dict[str, Tensor]:
        outputs, indices, settings = step.forward(), step.indices, self.settings
        labels = self.labels[indices]
        terms = {
            "im": information_maximisation(outputs.logits, self.shares),
            "cst": (
                both_cross_entropies(outputs, labels)
                if settings.adm_loss
                else F.cross_entropy(outputs.logits, labels)
            ),
        }
        loss = terms["im"] + settings.alpha * terms["cst"]
        if settings.beta:
            terms["cmk"] = self._alignment(step, outputs.features, labels.where(~self.easy[indices], -1))
            loss = loss + settings.beta * terms["cmk"]
        write_rows(self.banks, indices, outputs, auxiliary=settings.adm_loss)
        return {"loss": loss, **terms}

    def finish(self, observe: Observe) -> Outputs:
        if self.settings.refit:
            self.banks = as_bank_rows(outputs := observe())
            self._relabel(first=False)
            return Outputs(*head_outputs(self.model, outputs.tokens), *outputs[2:])
        return observe()

    def _relabel(self, first: bool) -> None:
        settings, banks, backend = self.settings, self.banks, self.backends["knn"]
        k = settings.neighbours or _NEIGHBOURS
        labeller = Labeller(settings.centroid_momentum, k, settings.temperature, backend, self.centroids)
        by_graph = settings.pseudo_labels == "graph" and self.settled is None
        undecided = first and self.tests_shares
        if by_graph or undecided:
            graph = Graph(banks.tokens, len(self.shares), k, backend)
        if undecided and not fits_equal_shares(graph, banks.logits):
            self.first_logits = banks.logits.clone()
        labels = self._graph_labels(graph, first) if by_graph else self.settled
        if labels is None:
            self.labels, self.easy = labeller(banks)
        else:
            self.labels, self.easy = labels, labels == labeller.auxiliary_labels(banks)
        self.easy_rows = self.easy.nonzero()[:, 0]
        one_hot = torch.zeros_like(banks.logits).scatter_(1, self.labels[:, None], 1.0)
        if self.first_logits is not None:
            self.shares = one_hot.mean(dim=0)
        if settings.refit:
            refit_head(
                self.model, banks.tokens, one_hot.lerp(one_hot.mean(dim=1, keepdim=True), _REFIT_SMOOTHING)
            )
            self.banks = as_bank_rows(Outputs(*head_outputs(self.model, banks.tokens), *banks[2:]))

    def _graph_labels(self, graph: Graph, first: bool) -> Tensor:
        if self.first_logits is None:
            labels = clustered_chances(graph, self.banks.logits, self.shares).argmax(dim=1)
        else:
            labels = cautious_chances(graph, self.first_logits).argmax(dim=1)
        own = self.banks.logits.argmax(dim=1)
        if first and self.shares[own].all() and is_at_home(graph, self.banks.logits, labels):
            labels = self.settled = own
        return labels

    def _alignment(self, step: Step, features: Tensor, hard_labels: Tensor) -> Tensor:
        easy = len(self.easy_rows)
        drawn = self.draws(step).choice(easy, min(self.settings.easy_samples, easy), replace=False)
        rows = self.easy_rows[to_device(torch.from_numpy(drawn), self.device)]
        return cmk_mmd(
            F.normalize(features),
            hard_labels,
            self.banks.features[rows],
            self.labels[rows],
            backend=self.backends["mmd"],
        )
