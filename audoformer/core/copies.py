"""Finds near copies, such as the frames of a video, so that each group of them can count as one image.

Otherwise the copies are each other's only neighbours, and the graph never joins two different pictures.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.space import EmbeddingSpace

# The whitened cosine is about 0.75 between two frames, and about 0.25 between an image and its nearest other.
_LEAST_COPY_COSINE = 0.55
_NEIGHBOURS_CHECKED = 5


def share_of_copies(space: EmbeddingSpace) -> float:
    """The share of the images' nearest neighbours that are copies of them."""
    return float(_neighbour_is_copy(space).float().mean())


def groups_of_copies(space: EmbeddingSpace, classes: int) -> Tensor:
    """Each row's group, numbered from 0. Two rows are in one group if a chain of copies joins them."""
    rows = torch.arange(len(space.neighbours), device=space.neighbours.device)
    links = space.neighbours[:, :_NEIGHBOURS_CHECKED].where(_neighbour_is_copy(space), rows[:, None])
    groups = _connected_components(links)
    # A tight group of over half an average class may be the class itself, so its rows stay apart.
    is_too_large = groups.bincount()[groups] > len(rows) / (2 * classes)
    numbered: Tensor = torch.where(is_too_large, rows, groups).unique(return_inverse=True)[1]
    return numbered


def group_means(values: Tensor, groups: Tensor) -> Tensor:
    """The mean row of `values` in each group, for groups that are numbered from 0."""
    # index_add would be simpler, but its sums on a GPU differ from run to run.
    sizes = groups.bincount()
    starts = sizes.cumsum(dim=0) - sizes
    return F.embedding_bag(groups.argsort(stable=True), values, starts, mode="mean")


def _neighbour_is_copy(space: EmbeddingSpace) -> Tensor:
    """[N, _NEIGHBOURS_CHECKED] booleans."""
    points = space.whitened
    cosines = [(points * points[rows]).sum(dim=1) for rows in space.neighbours[:, :_NEIGHBOURS_CHECKED].T]
    return torch.stack(cosines, dim=1) > _LEAST_COPY_COSINE


def _connected_components(links: Tensor) -> Tensor:
    """For each row, the lowest row that is connected to it. Row i has an edge to each row in `links[i]`."""
    lowest = torch.arange(len(links), device=links.device)
    while True:
        # Pass the lowest known row along each edge in both directions, then take that row's own lowest.
        passed = lowest[links].amin(dim=1).minimum(lowest)
        passed = passed.scatter_reduce(0, links.flatten(), passed.repeat_interleave(links.shape[1]), "amin")
        passed = passed[passed]
        if torch.equal(passed, lowest):
            return lowest
        lowest = passed
