"""All the evidence together: weigh the guide, set the strangers aside, label, and fit the head.

`Adapter` calls this once. The training loop calls it at each refresh.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from audoformer.core import guide, health, memory, unknown
from audoformer.core.evidence import Evidence
from audoformer.core.graph import Graph
from audoformer.core.head import HeadUpdate
from audoformer.core.labelling import Labeller, Labelling
from audoformer.core.memory import Memory
from audoformer.core.outputs import Outputs
from audoformer.core.unknown import Detector

_LABELLER = "labeller."
_MANY_STRANGERS = 0.25  # the share of the images at which a run without `unknown` warns


class Findings(NamedTuple):
    labels: Tensor
    """From all the evidence together; -1 is a stranger."""
    unknown_scores: Tensor
    health: dict[str, Any]
    warnings: list[str]
    detector: Detector | None
    """With `unknown`, for the saved model."""
    memory: Memory
    """For a later run that starts from the same original model."""


@dataclass
class Fitter:
    class_shares: str | Tensor
    neighbours: int
    knn_backend: str
    state: dict[str, Tensor]
    """Empty at first. It then holds the first call's decisions and the last call's labels."""
    unknown: bool = False
    seed: int = 0
    memory: Memory | None = None
    """An earlier run's `Findings.memory`."""

    def __call__(
        self,
        evidence: Evidence,
        labels: Tensor | None = None,
        reach: Tensor | None = None,
        *,
        calibrated: bool = False,
        classify: Callable[[Tensor], Tensor] | None = None,
    ) -> Labelling:
        """As `Labeller`, but a stranger's label is -1.

        `classify` gives the model's present logits for the remembered embeddings, once its head has changed.
        """
        if "trust" not in self.state:
            self._decide(evidence)
        trust, known, labeller = self._trust, self._known, self._labeller
        spaces, space_weights = guide.spaces(evidence, trust)
        labelling = labeller(
            self._trusted(evidence),
            labels,
            reach,
            logits=guide.combined_logits(evidence, trust),
            spaces=spaces,
            space_weights=space_weights,
            weights=known.float() if self.unknown else None,
            calibrated=calibrated,
        )
        self.state.update({_LABELLER + name: part for name, part in labeller.state.items()})
        labels = self.state["labels"] = labelling.labels.where(known, -1)
        if self.memory is not None:
            head = self._head_with_memory(self.memory, evidence, labels, reach, calibrated, classify)
            labelling = labelling._replace(head=head)
        return labelling._replace(labels=labels)

    def conclude(self, evidence: Evidence, before: Outputs, after: Outputs) -> Findings:
        """`before` is by the original model and `after` by the adapted one, which is to be saved."""
        evidence = evidence._replace(embeddings=before.embeddings, logits=before.logits)
        labels, scores, trust = self.state["labels"], self.state["unknown_scores"], self._trust
        labeller = self._labeller
        findings, warning = health.examine(
            before,
            after,
            labeller.assumption,
            labeller.tests_prior,
            evidence=self._trusted(evidence),
            weights=self._known.float() if self.unknown else None,
        )
        given = torch.full_like(labels, -1) if evidence.labels is None else evidence.labels
        strange = float((scores > unknown.THRESHOLD).float().mean())
        findings["evidence"] = {
            "model_weight": 1 - trust.logits,
            "guide_weight": trust.logits,
            "guide_embeddings_weight": trust.embeddings,
            "labels": int((given >= 0).sum()),
            "unknown_share": strange,
            "remembered": 0 if self.memory is None else len(self.memory["labels"]),
        }
        warnings = [warning] if warning else []
        if not self.unknown and strange > _MANY_STRANGERS:
            warnings.append(
                f"About {strange:.0%} of the images look like none of the classes. If some are of no class, "
                "pass --unknown (unknown=True), which finds them and keeps them out of training."
            )
        detector = unknown.fit_detector(after.embeddings, after.logits, scores) if self.unknown else None
        rows = {"embeddings": before.embeddings, "logits": before.logits, "labels": given, "targets": labels}
        kept = memory.bounded(memory.joined(self.memory, rows, self.seed))
        return Findings(labels, scores, findings, warnings, detector, {n: p.cpu() for n, p in kept.items()})

    @property
    def _labeller(self) -> Labeller:
        own = {name.removeprefix(_LABELLER): part for name, part in self.state.items() if _LABELLER in name}
        return Labeller(self.class_shares, self.neighbours, self.knn_backend, own)

    @property
    def _trust(self) -> guide.Trust:
        return guide.Trust(*self.state["trust"].tolist())

    @property
    def _known(self) -> Tensor:
        return self.state["unknown_scores"] <= (unknown.THRESHOLD if self.unknown else torch.inf)

    def _trusted(self, evidence: Evidence) -> Evidence:
        """A guide that has no weight is no witness either."""
        trust = self._trust
        return evidence._replace(
            guide_logits=evidence.guide_logits if trust.logits else None,
            guide_embeddings=evidence.guide_embeddings if trust.embeddings else None,
        )

    def _decide(self, evidence: Evidence) -> None:
        if self.memory is not None:
            memory.check_fits(self.memory, Evidence(*evidence[:2]).present())
        trust = guide.weigh(evidence, self.neighbours, self.knn_backend)
        spaces, weights = guide.spaces(evidence, trust)
        graph = Graph(spaces, evidence.logits.shape[1], self.neighbours, self.knn_backend, weights)
        scores = unknown.stranger_scores(graph, guide.combined_logits(evidence, trust))
        if evidence.labels is not None:
            scores = scores.where(evidence.labels < 0, 0.0)
        self.state.update(trust=scores.new_tensor(trust), unknown_scores=scores)

    def _head_with_memory(
        self,
        earlier: Memory,
        evidence: Evidence,
        labels: Tensor,
        reach: Tensor | None,
        calibrated: bool,
        classify: Callable[[Tensor], Tensor] | None,
    ) -> HeadUpdate:
        """The head that gives the remembered images their labels too."""
        embeddings, logits, targets = (
            earlier[n].to(labels.device) for n in ("embeddings", "logits", "targets")
        )
        logits = logits if classify is None else classify(embeddings)
        both = Evidence(torch.cat([embeddings, evidence.embeddings]), torch.cat([logits, evidence.logits]))
        targets = torch.cat([targets, labels])
        labeller = Labeller("equal", self.neighbours, self.knn_backend)
        weights = (targets >= 0).float()
        return labeller(both, targets.clamp(min=0), reach, weights=weights, calibrated=calibrated).head
