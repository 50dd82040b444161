"""Which images to label: those that together resemble the most others (greedy facility location)."""

from typing import NamedTuple

import torch
from torch import Tensor

# The work is bounded by choosing among a random subset of the nodes, to cover another.
_CANDIDATES = 512
_COVERED = 1024
_PICKS_A_ROUND = 64  # after these, further candidates are drawn


class Pool(NamedTuple):
    """The images to choose from. Near copies share a node, as they do in a `Sample`."""

    points: Tensor
    """[nodes, width] unit vectors."""
    is_labelled: Tensor
    """For each node."""
    rows: Tensor
    nodes: Tensor
    """The node of each of `rows`."""


def suggestions(pool: Pool, eligible: Tensor, count: int, seed: int) -> Tensor:
    """Up to `count` of the rows that `eligible` marks, the best first."""
    generator = torch.Generator().manual_seed(seed)
    device = eligible.device
    # One eligible row stands for each node. A node without any keeps -1.
    row_of_node = torch.full((len(pool.points),), -1, device=device)
    row_of_node.scatter_reduce_(0, pool.nodes, pool.rows.where(eligible[pool.rows], -1), "amax")

    shuffled = torch.randperm(len(pool.points), generator=generator).to(device)
    to_cover = pool.points[shuffled[:_COVERED]]
    taken = pool.is_labelled.clone()
    picks: list[int] = []
    while len(picks) < count:
        is_free = (row_of_node >= 0) & ~taken
        candidates = shuffled[is_free[shuffled]][:_CANDIDATES]
        if not len(candidates):
            break
        coverage = to_cover.new_zeros(len(to_cover))
        if taken.any():
            coverage = (pool.points[taken] @ to_cover.T).amax(dim=0).clamp(min=0)
        similarities = to_cover @ pool.points[candidates].T
        wanted = min(count - len(picks), _PICKS_A_ROUND)
        best = candidates[facility_location(similarities, coverage, wanted)]
        picks += best.tolist()
        taken[best] = True

    rows = row_of_node[picks]
    if len(rows) < count:  # only copies are left, and rows outside the pool
        rest = eligible.index_fill(0, rows, False).nonzero()[:, 0]
        rows = torch.cat([rows, rest[torch.randperm(len(rest), generator=generator).to(device)]])
    return rows[:count]


def facility_location(similarities: Tensor, coverage: Tensor, count: int) -> list[int]:
    """Pick `count` columns of `similarities`, each time the one that raises the total coverage most.

    A row's coverage is its similarity to the nearest column picked so far, and starts at `coverage`.
    """
    excess = (similarities - coverage[:, None]).clamp_(min=0)
    gains = excess.sum(dim=0)
    picks = []
    for _ in range(min(count, len(gains))):
        best = int(gains.argmax())
        picks.append(best)
        # Only the rows that the pick covers better change what the other columns can still gain.
        rows = excess[:, best].nonzero()[:, 0]
        before = excess[rows]
        lost = torch.minimum(before, before[:, best, None])
        excess[rows] = before - lost
        gains -= lost.sum(dim=0)
        gains[best] = -torch.inf
    return picks
