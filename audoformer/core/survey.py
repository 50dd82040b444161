"""A bounded sample of a target, in which near copies count once: all that weighing the evidence needs."""

from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.copies import GraphCache
from audoformer.core.evidence import Evidence
from audoformer.core.graph import AXES, Graph, Projection, on_principal_axes
from audoformer.core.memory import capacity, lots
from audoformer.core.tiles import by_rows, is_large, product

Space = TypeVar("Space", Tensor, Projection)


class Survey:
    """`nodes` holds the sample's evidence. `guide_share` is the weight of the guide's embeddings."""

    def __init__(
        self, evidence: Evidence, neighbours: int, knn_backend: str, seed: int, graphs: GraphCache
    ) -> None:
        count, classes = evidence.logits.shape
        self._evidence, self._neighbours, self._knn_backend = evidence, neighbours, knn_backend
        drawn = lots(evidence.given, seed).topk(min(count, capacity(classes)), largest=False)
        self._rows = drawn.indices.sort().values
        sample = evidence.rows(self._rows)
        graph, self._copies = graphs([sample.embeddings], classes, neighbours, knn_backend)
        pooled = {
            name: self._copies.mean(part) for name, part in sample._replace(labels=None).present().items()
        }
        self.nodes = Evidence(**pooled, labels=self._copies.label(sample.given))
        self._graphs = {(0.0, neighbours): graph}
        self._nearest: dict[float, Tensor] = {}
        guides = map(on_principal_axes, self.nodes.spaces[1:])
        self._projections = [Projection(graph.points, graph.whitened), *guides]

    def graph(self, guide_share: float, neighbours: int | None = None) -> Graph:
        key = guide_share, neighbours or self._neighbours
        if key not in self._graphs:
            spaces, shares = weighted_spaces(self._projections, guide_share)
            self._graphs[key] = Graph(spaces, self.nodes.logits.shape[1], key[1], self._knn_backend, shares)
        return self._graphs[key]

    def to_rows(self, values: Tensor, guide_share: float) -> Tensor:
        """The nodes' values, for every image. One that is not in the sample takes its nearest node's."""
        groups = self._copies.groups
        if len(groups) == len(self._evidence.logits):
            return values[groups]
        if guide_share not in self._nearest:
            self._nearest[guide_share] = self._nearest_nodes(guide_share).index_copy(0, self._rows, groups)
        return values[self._nearest[guide_share]]

    def _nearest_nodes(self, guide_share: float) -> Tensor:
        spaces, shares = weighted_spaces(self._evidence.spaces, guide_share)
        banks, _ = weighted_spaces(self.nodes.spaces, guide_share)
        centres = [bank.mean(dim=0) for bank in banks]

        def joined(*parts: Tensor) -> Tensor:
            each = zip(parts, centres, shares, strict=True)
            return torch.cat([share**0.5 * F.normalize(part - centre) for part, centre, share in each], dim=1)

        bank, axes = joined(*banks), None
        if is_large(spaces[0]) and bank.shape[1] > 2 * AXES:
            axes = torch.linalg.eigh(bank.T @ bank).eigenvectors[:, -AXES:]
            bank = bank @ axes

        def nearest(*parts: Tensor) -> Tensor:
            points = joined(*parts) if axes is None else product(joined(*parts), axes)
            return product(points, bank.T).argmax(dim=1)

        return by_rows(nearest, *spaces)


def weighted_spaces(spaces: list[Space], guide_share: float) -> tuple[list[Space], list[float]]:
    """Of the model's space and the guide's, those that have any weight, and their weights."""
    kept = [pair for pair in zip(spaces, (1 - guide_share, guide_share), strict=False) if pair[1]]
    return [space for space, _ in kept], [share for _, share in kept]
