"""All the evidence together: weigh the guide, set the strangers aside, label, and fit the head.

`Adapter` calls this once. The training loop calls it at each refresh.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from audoformer.core import few_labels, guide, health, likeliest, memory, unknown
from audoformer.core.clusters import with_named_clusters
from audoformer.core.copies import GraphCache
from audoformer.core.evidence import Evidence
from audoformer.core.head import HeadUpdate, fit_head
from audoformer.core.labelling import Labeller, Labelling
from audoformer.core.memory import Memory
from audoformer.core.outputs import Outputs
from audoformer.core.survey import Survey, weighted_spaces
from audoformer.core.tiles import by_rows
from audoformer.core.unknown import Detector

_LABELLER = "labeller."
_ANCHORED_WEIGHT = 0.1  # of a row whose run was too small or partial to free the head, beside one that did
_MANY_STRANGERS = 0.15  # the share of the images at which a run without `unknown` warns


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
    plain: bool = False
    """As `Labeller`'s."""
    graphs: GraphCache = field(default_factory=GraphCache)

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
        state, start = self.state, evidence
        if "trust" not in state:
            start = self._with_earlier_gains(evidence, reach)
            self._decide(start)
        known, labeller = self._known, self._labeller
        if labels is None and "probe_votes" in state:
            labels = _outvoted(self._label(self._labeller, start, None, reach, False), state["probe_votes"])
        labelling = self._label(labeller, start, labels, reach, calibrated)
        state.update({_LABELLER + name: part for name, part in labeller.state.items()})
        state.update(
            labels=labelling.labels.where(known, -1), freedom=evidence.logits.new_tensor(labelling.freedom)
        )
        likeliest.store(state, "targets", labelling.targets)
        state["targets"] = state["targets"] * known[:, None]
        if self.memory is not None:
            head = _fit_to(self._remembered(evidence, classify), self._rows(evidence), reach=reach)
            labelling = labelling._replace(head=head._replace(scale=labelling.head.scale))
        return labelling._replace(labels=state["labels"])

    def conclude(self, evidence: Evidence, before: Outputs, after: Outputs) -> Findings:
        """`before` is by the original model and `after` by the adapted one, which is to be saved."""
        evidence = evidence._replace(embeddings=before.embeddings, logits=before.logits)
        scores, trust, labeller = self.state["unknown_scores"], self._trust, self._labeller
        # A guide that has no weight is no witness either.
        witnesses = evidence._replace(
            guide_logits=evidence.guide_logits if trust.logits else None,
            guide_embeddings=evidence.guide_embeddings if trust.embeddings else None,
        )
        findings, warning = health.examine(
            before,
            after,
            labeller.assumption,
            labeller.tests_prior,
            evidence=witnesses,
            weights=self._known.float() if self.unknown else None,
            seed=self.seed,
            graphs=self.graphs,
        )
        strange = float((scores > unknown.THRESHOLD).float().mean())
        findings["evidence"] = {
            "model_weight": 1 - trust.logits,
            "guide_weight": trust.logits,
            "guide_embeddings_weight": trust.embeddings,
            "labels": int((evidence.given >= 0).sum()),
            "unknown_share": strange,
            "earlier_images": 0 if self.memory is None else len(self.memory["labels"]),
        }
        if "neighbour_recall" in labeller.state:
            findings["evidence"]["neighbour_recall"] = float(labeller.state["neighbour_recall"])
        warnings = [warning] if warning else []
        if evidence.guide_logits is not None and not trust.logits:
            warnings.append(
                "The guide's predictions were not used: they do not fit these images and classes. "
                "Check the class names, their order and the prompt."
            )
        if not self.unknown and strange > _MANY_STRANGERS:
            warnings.append(
                f"About {strange:.0%} of the images look like none of the classes. If some are of no class, "
                "pass --unknown (unknown=True), which finds them and keeps them out of training."
            )
        detector = (
            unknown.fit_detector(after.embeddings, after.logits, scores, self.seed) if self.unknown else None
        )
        weight = max(float(self.state["freedom"]), _ANCHORED_WEIGHT)
        kept = memory.bounded(memory.joined(self.memory, self._rows(evidence), self.seed, weight))
        kept = {name: part.to("cpu", copy=True).contiguous() for name, part in kept.items()}
        return Findings(self.state["labels"], scores, findings, warnings, detector, kept)

    @property
    def _labeller(self) -> Labeller:
        own = {name.removeprefix(_LABELLER): part for name, part in self.state.items() if _LABELLER in name}
        return Labeller(self.class_shares, self.neighbours, self.knn_backend, own, self.plain, self.graphs)

    @property
    def _trust(self) -> guide.Trust:
        return guide.Trust(*self.state["trust"].tolist())

    @property
    def _known(self) -> Tensor:
        return self.state["unknown_scores"] <= (unknown.THRESHOLD if self.unknown else torch.inf)

    def _advised(self, evidence: Evidence) -> Tensor:
        """The model's logits, with what the guide and the true labels add to them."""
        if "advice" not in self.state:
            return evidence.logits
        return (self.state["own_factor"] * evidence.logits).add_(self.state["advice"])

    def _label(
        self,
        labeller: Labeller,
        evidence: Evidence,
        labels: Tensor | None,
        reach: Tensor | None,
        calibrated: bool,
    ) -> Labelling:
        first = not labeller.state
        spaces, space_weights = weighted_spaces(evidence.spaces, self._trust.embeddings)
        label = partial(
            labeller,
            evidence,
            labels,
            reach,
            logits=self._advised(evidence),
            spaces=spaces,
            space_weights=space_weights,
            weights=self._known.float(),
            calibrated=calibrated,
        )
        labelling = label()
        # A guide's sharp logits pass for those of a model in its own domain, but the graph still mends them.
        if (
            first
            and labels is None
            and self._trust.logits
            and labeller.state.pop("settled", None) is not None
        ):
            labeller.state.pop("settled_probs", None)
            return label()
        return labelling

    def _with_earlier_gains(self, evidence: Evidence, reach: Tensor | None) -> Evidence:
        """The original model's logits, as the head of the earlier runs would give them."""
        if self.memory is None:
            return evidence
        memory.check_fits(self.memory, Evidence(evidence.embeddings, evidence.logits).present())
        head = _fit_to(self._remembered(evidence, None), reach=reach)
        return evidence._replace(logits=head.apply(evidence.embeddings, evidence.logits))

    def _survey(self, evidence: Evidence) -> Survey:
        return Survey(evidence, self.neighbours, self.knn_backend, self.seed, self.graphs)

    def _decide(self, evidence: Evidence) -> None:
        """Only the unadapted model can be weighed: training makes it agree with the others."""
        survey = self._survey(evidence)
        trust = guide.weigh(survey)
        logits = guide.combined(survey.nodes, *guide.factors(survey.nodes, trust.logits))
        scores = unknown.stranger_scores(survey.graph(trust.embeddings), logits, guided=trust.logits > 0)
        self.state["unknown_scores"] = survey.to_rows(scores, trust.embeddings).where(evidence.given < 0, 0.0)
        if any(trust) or (evidence.given >= 0).any():
            if not self._known.all():
                survey = self._survey(evidence.rows(self._known))
                trust = guide.weigh(survey)
            self._advise(evidence, survey, trust)
        self.state["trust"] = scores.new_tensor(trust)

    def _advise(self, evidence: Evidence, survey: Survey, trust: guide.Trust) -> None:
        """Stores what the guide and the true labels add to the model's logits. `survey` has no strangers."""
        graph, given, known = survey.graph(trust.embeddings), survey.nodes.given, self._known
        own, guides = guide.factors(survey.nodes, trust.logits)
        logits = combined = guide.combined(survey.nodes, own, guides)

        def for_rows(values: Tensor) -> Tensor:
            rows = survey.to_rows(values, trust.embeddings)
            return rows if known.all() else torch.zeros_like(evidence.logits).index_put_((known,), rows)

        if (given >= 0).any():
            logits = few_labels.corrected(graph, logits, given)
            self.state["probe_votes"] = for_rows(few_labels.probe_votes(graph, logits, given))
        if trust.embeddings and not trust.logits:
            logits = with_named_clusters(survey, trust.embeddings, logits)

        def advice(change: Tensor, model: Tensor, guided: Tensor | None = None) -> Tensor:
            both = own * model + (0.0 if guided is None else guides * guided)
            return guide.centred(both + change) - own * model

        change = for_rows(logits - combined)
        second = [] if evidence.guide_logits is None else [evidence.guide_logits]
        self.state.update(
            own_factor=logits.new_tensor(own),
            advice=by_rows(advice, change, evidence.logits, *second, out=change),
        )

    def _rows(self, evidence: Evidence) -> dict[str, Tensor]:
        """What is remembered of each image. A stranger's targets are all 0."""
        return {
            "embeddings": evidence.embeddings,
            "logits": evidence.logits,
            "labels": evidence.given,
            "targets": likeliest.load(self.state, "targets", evidence.logits.shape[1]),
            "freedom": self.state["freedom"].expand(len(evidence.logits)),
        }

    def _remembered(self, evidence: Evidence, classify: Callable[[Tensor], Tensor] | None) -> Memory:
        rows = {name: part.to(evidence.logits.device) for name, part in (self.memory or {}).items()}
        return rows if classify is None else rows | {"logits": classify(rows["embeddings"])}


def _outvoted(labelling: Labelling, votes: Tensor) -> Tensor:
    """The labels, once `votes` are added to their probs. A model that kept its own labels is sure of them."""
    labels = labelling.labels[:, None]
    sure = torch.zeros_like(votes).scatter_(1, labels, 1.0)
    probs = labelling.probs.where(labelling.probs.argmax(dim=1, keepdim=True) == labels, sure)
    return (probs + votes).argmax(dim=1)


def _fit_to(*parts: dict[str, Tensor], reach: Tensor | None) -> HeadUpdate:
    """The head that gives all these rows their targets, as free of its anchor as any of their runs was."""
    embeddings, logits, targets, freedom = (
        torch.cat([part[name] for part in parts]) for name in ("embeddings", "logits", "targets", "freedom")
    )
    weights = targets.any(dim=1) * freedom.clamp(min=_ANCHORED_WEIGHT)
    return fit_head(embeddings, logits, targets, reach, weights, 1 - float(freedom.max()))
