"""One labelling of a target: the class prior, the labels, and the head that gives them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.evidence import Evidence
from audoformer.core.graph import Graph
from audoformer.core.head import HeadUpdate, fit_head
from audoformer.core.propagation import cautious_probs, clustered_probs, fits_uniform_prior, is_in_domain

NEIGHBOURS = 5
_SMOOTHING = 0.1


class Labelling(NamedTuple):
    labels: Tensor
    class_prior: Tensor
    head: HeadUpdate
    probs: Tensor


@dataclass
class Labeller:
    """Labels the same images again as the model trains. What it decides the first time, it keeps to."""

    class_shares: str | Tensor
    """"auto", "equal", or the stated prior."""
    neighbours: int
    knn_backend: str
    state: dict[str, Tensor] = field(default_factory=dict)
    """`class_prior`; the unadapted model's `first_logits`, where the prior is estimated; and its
    predictions as `settled`, where the images are in its domain."""

    @property
    def assumption(self) -> str:
        if isinstance(self.class_shares, Tensor):
            return "stated"
        return "estimated" if "first_logits" in self.state else "equal"

    @property
    def tests_prior(self) -> bool:
        return isinstance(self.class_shares, str) and self.class_shares == "auto"

    def __call__(
        self,
        evidence: Evidence,
        labels: Tensor | None = None,
        reach: Tensor | None = None,
        *,
        logits: Tensor | None = None,
        spaces: Sequence[Tensor] | None = None,
        space_weights: Sequence[float] | None = None,
        weights: Tensor | None = None,
        calibrated: bool = False,
    ) -> Labelling:
        """`labels` from another rule, such as the paper's centroids, take the place of the graph's.

        The graph joins the `spaces` and spreads the `logits`; by default both are the model's own.
        Rows whose `weights` are 0 take no part.
        """
        state, classes = self.state, evidence.logits.shape[1]
        logits = evidence.logits if logits is None else logits
        weights = logits.new_ones(len(logits)) if weights is None else weights.to(logits)
        first, rows = not state, weights > 0
        given = torch.full_like(rows, -1, dtype=torch.long) if evidence.labels is None else evidence.labels
        logits = logits.where(given[:, None] < 0, 10.0 * F.one_hot(given.clamp(min=0), classes))
        labels = state.get("settled") if labels is None else labels
        if labels is None or (first and self.tests_prior):
            kept = [space[rows] for space in spaces or [evidence.embeddings]]
            graph = Graph(kept, classes, self.neighbours, self.knn_backend, space_weights)
        if first:
            stated = self.class_shares
            state["class_prior"] = (
                stated.to(logits) if isinstance(stated, Tensor) else logits.new_full((classes,), 1 / classes)
            )
            if self.tests_prior and not fits_uniform_prior(graph, logits[rows]):
                state["first_logits"] = logits.clone()
        probs = logits.softmax(dim=1)
        if labels is None:
            prior, own = state["class_prior"], logits.argmax(dim=1)
            if "first_logits" in state:
                probs[rows] = cautious_probs(graph, state["first_logits"][rows])
            else:
                probs[rows] = clustered_probs(graph, logits[rows], prior)
            labels = probs.argmax(dim=1)
            if first and prior[own].all() and is_in_domain(graph, logits[rows], labels[rows]):
                labels = state["settled"] = own
        labels = labels.where(given < 0, given)
        one_hot = torch.zeros_like(logits).scatter_(1, labels[:, None], 1.0)
        if "first_logits" in state:
            state["class_prior"] = one_hot[rows].mean(dim=0)
        targets = one_hot.lerp(one_hot.mean(dim=1, keepdim=True), _SMOOTHING)
        head = fit_head(evidence.embeddings, evidence.logits, targets, reach, weights)
        labels = labels.where(rows, head.apply(evidence.embeddings, evidence.logits).argmax(dim=1))
        return Labelling(labels, state["class_prior"], head, probs)
