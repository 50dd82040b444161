"""Near copies, such as the frames of a video, count once.

Left apart they are each other's only neighbours, and the graph joins no two different things.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from audoformer.core.graph import Graph
from audoformer.core.tiles import by_rows, class_sums

_COPY = 0.55  # the whitened cosine of frames is about 0.75, and that of an image and its nearest other 0.25
_CROWDED = 0.3  # the share of the edges that copies must take before they are worth a second graph


class Copies(NamedTuple):
    groups: Tensor
    """Each row's group."""
    sizes: Tensor
    """Each group's."""

    def mean(self, rows: Tensor) -> Tensor:
        """Of each group's rows."""
        if len(self.sizes) == len(rows):
            return rows
        return class_sums(rows, self.groups, len(self.sizes)).div_(self.sizes[:, None])

    def label(self, labels: Tensor) -> Tensor:
        """One of each group's labels; -1 only if it has no other."""
        return torch.full_like(self.sizes, -1).scatter_reduce(0, self.groups, labels, "amax")


def graph_of_originals(
    spaces: Sequence[Tensor],
    classes: int,
    neighbours: int,
    knn_backend: str,
    space_weights: Sequence[float] | None = None,
    merge: bool = True,
) -> tuple[Graph, Copies]:
    """A graph with one node for each group of near copies."""
    graph = Graph(spaces, classes, neighbours, knn_backend, space_weights)
    rows = torch.arange(len(spaces[0]), device=spaces[0].device)
    if merge and (joins := _joins_copies(graph)).float().mean() > _CROWDED:
        groups = _components(graph.neighbours.where(joins, rows[:, None]))
        # A tight group of over half an average class may be the class itself.
        groups = groups.where(groups.bincount()[groups] <= len(rows) / (2 * classes), rows)
        copies = Copies(*groups.unique(return_inverse=True, return_counts=True)[1:])
        merged = Graph(
            [copies.mean(space) for space in spaces], classes, neighbours, knn_backend, space_weights
        )
        # In embeddings with few degrees of freedom all is close, and merging leaves it so.
        if _joins_copies(merged).float().mean() < _CROWDED:
            return merged, copies
    return graph, Copies(rows, torch.ones_like(rows))


class GraphCache:
    """`graph_of_originals`, which gives its last answer again while the embeddings are the same."""

    def __init__(self) -> None:
        self._last: tuple[object, Tensor, tuple[Graph, Copies]] | None = None

    def __call__(
        self,
        spaces: Sequence[Tensor],
        classes: int,
        neighbours: int,
        knn_backend: str,
        space_weights: Sequence[float] | None = None,
        merge: bool = True,
    ) -> tuple[Graph, Copies]:
        shares = list(space_weights or ()) if len(spaces) > 1 else []
        key = classes, neighbours, shares, merge, [(space.shape, space.device) for space in spaces]
        # Banks are overwritten in place, so only their values can tell; and a copy would double them.
        sketch = torch.cat([by_rows(_sketch, space) for space in spaces])
        if self._last is None or self._last[0] != key or not torch.equal(self._last[1], sketch):
            self._last = None  # frees its memory for the next
            built = graph_of_originals(spaces, classes, neighbours, knn_backend, space_weights, merge)
            self._last = key, sketch, built
        return self._last[2]


def _sketch(rows: Tensor) -> Tensor:
    """Each row's product with one random direction."""
    return (rows * torch.randn(rows.shape[1], generator=torch.Generator().manual_seed(0)).to(rows)).sum(dim=1)


def _joins_copies(graph: Graph) -> Tensor:
    """For each edge."""

    def cosines(points: Tensor, neighbours: Tensor) -> Tensor:
        others = (graph.whitened.index_select(0, column) for column in neighbours.T)
        return torch.stack([torch.linalg.vecdot(points, other) for other in others], dim=1)

    return by_rows(cosines, graph.whitened, graph.neighbours) > _COPY


def _components(links: Tensor) -> Tensor:
    """The first row of each row's connected component."""
    first = torch.arange(len(links), device=links.device)
    while True:
        least = first[links].amin(dim=1).minimum(first)
        least = least.scatter_reduce(0, links.flatten(), least.repeat_interleave(links.shape[1]), "amin")
        if torch.equal(least := least[least], first):
            return first
        first = least
