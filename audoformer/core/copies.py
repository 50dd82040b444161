"""Near copies, such as the frames of a video, count once.

Left apart they are each other's only neighbours, and the graph joins no two different things.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.space import EmbeddingSpace

_COPY = 0.55  # the whitened cosine of frames is about 0.75, and that of an image and its nearest other 0.25
_NEAREST = 5


def share_of_copies(space: EmbeddingSpace) -> float:
    """The share of the nearest edges that join copies."""
    return float(_joins_copies(space).float().mean())


def groups_of_copies(space: EmbeddingSpace, classes: int) -> Tensor:
    """Each row's group, numbered from 0: the connected components of the edges between copies."""
    rows = torch.arange(len(space.neighbours), device=space.neighbours.device)
    links, first = space.neighbours[:, :_NEAREST].where(_joins_copies(space), rows[:, None]), rows
    while True:
        least = first[links].amin(dim=1).minimum(first)
        least = least.scatter_reduce(0, links.flatten(), least.repeat_interleave(links.shape[1]), "amin")
        if torch.equal(least := least[least], first):
            break
        first = least
    # A tight group of over half an average class may be the class itself.
    groups: Tensor = first.where(first.bincount()[first] <= len(rows) / (2 * classes), rows)
    return groups.unique(return_inverse=True)[1]


def group_means(values: Tensor, groups: Tensor) -> Tensor:
    """Not by index_add, whose sums on a GPU differ from run to run."""
    sizes = groups.bincount()
    return F.embedding_bag(groups.argsort(stable=True), values, sizes.cumsum(dim=0) - sizes, mode="mean")


def _joins_copies(space: EmbeddingSpace) -> Tensor:
    points, nearest = space.whitened, space.neighbours[:, :_NEAREST]
    return torch.stack([(points * points[rows]).sum(dim=1) for rows in nearest.T], dim=1) > _COPY
