"""One labelling of a target: the class prior, the labels, and the head that gives them."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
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
        self, evidence: Evidence, labels: Tensor | None = None, reach: Tensor | None = None
    ) -> Labelling:
        """`labels` from another rule, such as the paper's centroids, take the place of the graph's."""
        embeddings, logits, state = evidence.embeddings, evidence.logits, self.state
        first, classes = not state, logits.shape[1]
        labels = state.get("settled") if labels is None else labels
        if labels is None or (first and self.tests_prior):
            graph = Graph(embeddings, classes, self.neighbours, self.knn_backend)
        if first:
            stated = self.class_shares
            state["class_prior"] = (
                stated.to(logits) if isinstance(stated, Tensor) else logits.new_full((classes,), 1 / classes)
            )
            if self.tests_prior and not fits_uniform_prior(graph, logits):
                state["first_logits"] = logits.clone()
        if labels is None:
            labels = self._propagated(graph, logits, first)
        one_hot = torch.zeros_like(logits).scatter_(1, labels[:, None], 1.0)
        if "first_logits" in state:
            state["class_prior"] = one_hot.mean(dim=0)
        targets = one_hot.lerp(one_hot.mean(dim=1, keepdim=True), _SMOOTHING)
        return Labelling(labels, state["class_prior"], fit_head(embeddings, logits, targets, reach))

    def _propagated(self, graph: Graph, logits: Tensor, first: bool) -> Tensor:
        prior = self.state["class_prior"]
        if "first_logits" in self.state:
            labels = cautious_probs(graph, self.state["first_logits"]).argmax(dim=1)
        else:
            labels = clustered_probs(graph, logits, prior).argmax(dim=1)
        own = logits.argmax(dim=1)
        if first and prior[own].all() and is_in_domain(graph, logits, labels):
            labels = self.state["settled"] = own
        return labels
