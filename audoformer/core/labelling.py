"""One labelling of a target: the class prior, the labels, and the head that gives them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from audoformer.core import anchoring, calibration, likeliest, propagation
from audoformer.core.copies import Copies, GraphCache
from audoformer.core.evidence import Evidence
from audoformer.core.graph import Graph
from audoformer.core.head import HeadUpdate, fit_head
from audoformer.core.tiles import chosen, class_sums

NEIGHBOURS = 5
_SURE = 0.8  # the probability from which an image is evidence that its class is present
_SETTLING_ANCHOR = 0.8  # a head that is anchored more than this is labelled for only once


class Labelling(NamedTuple):
    labels: Tensor
    class_prior: Tensor
    head: HeadUpdate
    probs: Tensor
    """The graph's soft labels."""
    targets: Tensor
    """What the head was fitted to."""
    freedom: float
    """From 0, where the targets are the least change to the original model's probs, to 1."""


class _Nodes(NamedTuple):
    """The rows that take part, with each group of near copies as one node of a graph."""

    graph: Graph
    rows: Tensor
    copies: Copies
    given: Tensor | None
    """The nodes' true labels."""

    def pooled(self, values: Tensor) -> Tensor:
        return self.copies.mean(chosen(values, self.rows))

    def written_into(self, values: Tensor, of_nodes: Tensor) -> Tensor:
        return values.index_copy(0, self.rows, of_nodes[self.copies.groups])


@dataclass
class Labeller:
    """Labels the same images again as the model trains. What it decides the first time, it keeps to."""

    class_shares: str | Tensor
    """"auto", "equal", or the stated prior."""
    neighbours: int
    knn_backend: str
    state: dict[str, Tensor] = field(default_factory=dict)
    """`class_prior`, the model's `original_logits` and the labels' `expected_accuracy`. With an estimated
    prior the `first_logits` that were spread, and with another the `first_probs` and the `cluster_trust`.
    Labels that are not to change again are `settled`, with the head's `settled_probs`. An approximate
    search leaves its `neighbour_recall`."""
    plain: bool = False
    """The bare propagation: no blend, no anchor, and copies count singly."""
    graphs: GraphCache = field(default_factory=GraphCache)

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
        Rows whose `weights` are 0 take no part. A `calibrated` head is not one to go on training from.
        """
        state, classes = self.state, evidence.logits.shape[1]
        logits = evidence.logits if logits is None else logits
        weights = logits.new_ones(len(logits)) if weights is None else weights.to(logits)
        weights = weights if weights.any() else torch.ones_like(weights)
        rows, first = weights.nonzero()[:, 0], not state
        if first:
            stated = self.class_shares
            state["class_prior"] = (
                stated.to(logits) if isinstance(stated, Tensor) else logits.new_full((classes,), 1 / classes)
            )

        labels = state.get("settled") if labels is None else labels
        unmeasured = first and self.tests_prior if self.plain else "expected_accuracy" not in state
        if labels is None or unmeasured or (calibrated and "settled_probs" not in state):
            nodes = self._nodes(spaces or [evidence.embeddings], space_weights, rows, evidence)
            labels, probs = self._from_graph(nodes, logits, labels, first)
            weights = nodes.written_into(weights, 1 / nodes.copies.sizes.to(weights)) * weights
        else:
            probs = _one_hot(labels, logits)
        if evidence.labels is not None:
            labels = labels.where(evidence.labels < 0, evidence.labels)
        if "original_logits" not in state and not self.plain:
            state["original_logits"] = evidence.logits.clone()
        counts = _counts(labels, weights, classes)
        if "first_logits" in state:
            state["class_prior"] = counts / counts.sum()

        freedom = self._freedom(labels, probs, weights, counts)
        if "settled_probs" in state:
            targets, anchor = state["settled_probs"], 0.0
        else:
            original = state.get("original_logits", logits)
            targets, anchor = anchoring.anchored_targets(original, probs, labels, freedom), 1 - freedom
        head = fit_head(evidence.embeddings, evidence.logits, targets, reach, weights, anchor)

        def fitted(rows: Tensor | slice) -> Tensor:
            return head.apply(evidence.embeddings[rows], evidence.logits[rows])

        if anchor > _SETTLING_ANCHOR:  # each further fit would drag the anchor a little further
            targets = fitted(slice(None)).softmax(dim=1)
            state.update(settled=labels, settled_probs=targets)
        if len(left_out := (weights <= 0).nonzero()[:, 0]):
            labels = labels.index_copy(0, left_out, fitted(left_out).argmax(dim=1))
        if calibrated:
            scale = calibration.scale_for(
                fitted(calibration.sample_of(rows)), float(state["expected_accuracy"])
            )
            head = head._replace(scale=scale ** anchoring.density(counts) ** 2)
        return Labelling(labels, state["class_prior"], head, probs, targets, freedom)

    def _freedom(self, labels: Tensor, probs: Tensor, weights: Tensor, counts: Tensor) -> float:
        if self.plain:
            return 1.0
        if "settled_probs" in self.state:
            return 0.0
        if "first_logits" in self.state:  # a class's images may all be mistakes, but seldom sure ones
            counts = _counts(labels, weights * (probs.amax(dim=1) > _SURE), len(counts))
        elif isinstance(self.class_shares, Tensor):  # the user has given up the classes with no share
            counts = counts[self.state["class_prior"] > 0]
        return anchoring.coverage(counts)

    def _nodes(
        self, spaces: Sequence[Tensor], weights: Sequence[float] | None, rows: Tensor, evidence: Evidence
    ) -> _Nodes:
        spaces = [chosen(space, rows) for space in spaces]
        graph, copies = self.graphs(
            spaces, evidence.logits.shape[1], self.neighbours, self.knn_backend, weights, not self.plain
        )
        given = None if evidence.labels is None else copies.label(evidence.labels[rows])
        return _Nodes(graph, rows, copies, given)

    def _from_graph(
        self, nodes: _Nodes, logits: Tensor, labels: Tensor | None, first: bool
    ) -> tuple[Tensor, Tensor]:
        """Every row's label, unless it has one, and its probs."""
        state, graph, pooled = self.state, nodes.graph, nodes.pooled(logits)
        own, prior, clustered = logits.argmax(dim=1), state["class_prior"], None
        if first and self.tests_prior:
            clustered = propagation.clustered_probs(graph, pooled, prior, nodes.given)
            if not propagation.fits_uniform_prior(graph, pooled, clustered):
                state["first_logits"] = logits.clone()
        if labels is None:
            probs = self._propagated(nodes, pooled, clustered)
            if first and prior[own].all() and propagation.is_in_domain(graph, pooled, probs.argmax(dim=1)):
                labels = state["settled"] = own
        else:
            probs = propagation.cautious_probs(graph, pooled, nodes.given)
        del clustered
        every_row = probs if len(probs) == len(logits) else nodes.written_into(logits.softmax(dim=1), probs)
        labels = every_row.argmax(dim=1) if labels is None else labels
        if "cluster_trust" in state and "first_probs" not in state:
            likeliest.store(state, "first_probs", every_row)
        if graph.recall is not None:
            state["neighbour_recall"] = logits.new_tensor(graph.recall)
        # Training makes the graph and the model agree with the labels, right or wrong: only the first counts.
        if "expected_accuracy" not in state:
            expected = calibration.expected_accuracy(
                graph, pooled, probs, nodes.copies.label(labels[nodes.rows])
            )
            state["expected_accuracy"] = logits.new_tensor(expected)
        return labels, every_row

    def _propagated(self, nodes: _Nodes, logits: Tensor, clustered: Tensor | None) -> Tensor:
        state, graph, given = self.state, nodes.graph, nodes.given
        if "first_logits" in state:
            logits = nodes.pooled(state["first_logits"])
            probs = propagation.cautious_probs(graph, logits, given)
        else:
            if clustered is None:
                clustered = propagation.clustered_probs(graph, logits, state["class_prior"], given)
            if self.plain:
                return clustered
            if "first_probs" in state:
                first = likeliest.load(state, "first_probs", logits.shape[1])
                return nodes.pooled(first).lerp(clustered, float(state["cluster_trust"]))
            probs, trust = propagation.blended_probs(graph, logits, state["class_prior"], clustered, given)
            state["cluster_trust"] = logits.new_tensor(trust)
        if self.plain:
            return probs
        # Among a few images of each class, the nearest are too often of another.
        unaided = propagation.unaided_probs(
            logits, state["class_prior"] if "cluster_trust" in state else None, given
        )
        return unaided.lerp_(probs, anchoring.density(logits.argmax(dim=1).bincount()))


def _counts(labels: Tensor, weights: Tensor, classes: int) -> Tensor:
    return class_sums(weights[:, None], labels, classes)[:, 0]


def _one_hot(labels: Tensor, like: Tensor) -> Tensor:
    return torch.zeros_like(like).scatter_(1, labels[:, None], 1.0)
