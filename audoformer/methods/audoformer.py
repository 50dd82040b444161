"""AudoFormer's adaptation: information maximisation, consistent pseudo-labels and CMK-MMD (Equation 11)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.centroids import CentroidLabeller
from audoformer.core.copies import GraphCache
from audoformer.core.evidence import Evidence
from audoformer.core.fitter import Fitter
from audoformer.core.labelling import NEIGHBOURS
from audoformer.core.outputs import Outputs
from audoformer.data.class_files import read_shares
from audoformer.data.transfer import to_device
from audoformer.methods.shared.banks import as_bank_rows, write_rows
from audoformer.methods.shared.base import Adaptation, Conclusion, Observe, Step
from audoformer.methods.shared.losses import both_cross_entropies, information_maximisation, mean_of
from audoformer.model.head_update import absorb, reachable_logits, through_head
from audoformer.model.network import AudoFormer
from audoformer.settings import Settings, reads_adm
from audoformer_kernels import cmk_mmd, knn, mmd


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
        "guide",
        "prompt",
        "labels",
        "unknown",
    )
    state_names = ("banks", "labels", "easy", "easy_rows", "class_prior", "labelling", "centroids", "anchor")

    def __init__(self, model: AudoFormer, settings: Settings, device: torch.device, count: int) -> None:
        super().__init__(model, settings, device, count)
        self.needs_adm = reads_adm(settings)
        if settings.adm_loss:
            self.adm_use = "always"
        elif self.needs_adm or (model.adm is not None and settings.epochs):
            self.adm_use = "in passes"
        self.backends["knn"] = (
            "reference" if settings.reference else knn.resolve_backend(device, settings.knn)
        )
        if settings.beta and settings.epochs:
            self.backends["mmd"] = "reference" if settings.reference else mmd.resolve_backend(device)
        shares = settings.class_shares
        self._class_shares = shares if shares in ("auto", "equal") else read_shares(shares, model.classes)
        self.labelling: dict[str, Tensor] = {}
        self.centroids: dict[str, Tensor] = {}
        self.anchor: dict[str, Tensor] = {}
        """Where the images do not speak for every class: the `probs` to stay near, and their `weight`."""
        self._plain = settings.preset == "paper" or not settings.refit
        self._graphs = GraphCache()

    @property
    def _fitter(self) -> Fitter:
        graph = self._class_shares, self.settings.neighbours or NEIGHBOURS, self.backends["knn"]
        return Fitter(
            *graph, self.labelling, self.unknown, self.settings.seed, self.memory, self._plain, self._graphs
        )

    def refresh(self, epoch: int, observe: Observe) -> dict[str, float]:
        self.fill_banks(epoch, observe)
        self._relabel()
        return {"easy_share": len(self.easy_rows) / len(self.train_indices)}

    def losses(self, step: Step) -> dict[str, Tensor]:
        outputs, indices, settings = step.forward(), step.indices, self.settings
        labels = self.labels[indices]
        known = labels >= 0 if self.unknown else None
        terms = {
            "im": information_maximisation(outputs.logits, self.class_prior, known),
            "cst": (
                both_cross_entropies(outputs, labels)
                if settings.adm_loss
                else mean_of(F.cross_entropy(outputs.logits, labels.clamp(min=0), reduction="none"), known)
            ),
        }
        loss = terms["im"] + settings.alpha * terms["cst"]
        if settings.beta:
            terms["cmk"] = self._alignment(step, outputs.features, labels.where(~self.easy[indices], -1))
            loss = loss + settings.beta * terms["cmk"]
        if self.anchor:
            strayed = F.cross_entropy(outputs.logits, self.anchor["probs"][indices], reduction="none")
            terms["anchor"] = mean_of(strayed, known)
            loss = loss.lerp(terms["anchor"], self.anchor["weight"])
        write_rows(self.banks, indices, outputs)
        return {"loss": loss, **terms}

    def finish(self, observe: Observe) -> Outputs:
        """With no epochs, this is the one labelling: no refresh comes before it."""
        outputs = observe()
        # Without a refit the last labels will do, if there are any: a version-1 checkpoint holds none.
        if self.settings.refit or "labels" not in self.labelling:
            self.banks = as_bank_rows(outputs)
            self._relabel(last=True)
        return through_head(self.model, outputs) if self.settings.refit else outputs

    def conclude(self, before: Outputs, after: Outputs) -> Conclusion:
        found = self._fitter.conclude(
            Evidence(before.embeddings, before.logits, **self.evidence), before, after
        )
        return Conclusion(found.health, found.warnings, found.labels, found.detector, found.memory)

    def _relabel(self, last: bool = False) -> None:
        settings, banks, fitter = self.settings, self.banks, self._fitter
        centroids = CentroidLabeller(
            settings.centroid_momentum,
            fitter.neighbours,
            settings.temperature,
            fitter.knn_backend,
            self.centroids,
        )
        papers = centroids(banks) if settings.pseudo_labels == "centroids" else None
        reach = reachable_logits(self.model) if settings.refit else None
        evidence = Evidence(banks.embeddings, banks.logits, **self.evidence)
        labelling = fitter(
            evidence,
            papers.labels if papers else None,
            reach,
            calibrated=last and not self._plain,
            classify=self._logits_of,
        )
        self.labels, self.class_prior, weight = labelling.labels, labelling.class_prior, 1 - labelling.freedom
        self.anchor = (
            {"probs": labelling.targets, "weight": banks.logits.new_tensor(weight)} if weight else {}
        )
        if not last:
            self.easy = papers.easy if papers else self.labels == centroids.second_opinion(banks)
            self.easy_rows = self.easy.nonzero()[:, 0]
        if settings.refit:
            absorb(self.model, labelling.head, banks.embeddings)
            self.banks = as_bank_rows(through_head(self.model, banks))

    def _logits_of(self, embeddings: Tensor) -> Tensor:
        return through_head(self.model, self.banks._replace(embeddings=embeddings)).logits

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
