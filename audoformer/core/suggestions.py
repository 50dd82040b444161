"""Which rows to label: those that together stand for the most others (greedy facility location)."""

import torch
from torch import Tensor

from audoformer.core.sample import Sample

_CANDIDATES, _COVERED = 512, 1024
"""Random subsets of the nodes of these sizes bound the work."""
_A_ROUND = 64  # picks from one set of candidates


def suggestions(sample: Sample, eligible: Tensor, count: int, seed: int) -> Tensor:
    """Up to `count` of the rows that `eligible` marks, the best first."""
    random, device = torch.Generator().manual_seed(seed), eligible.device
    points, taken = sample.inputs.spaces[0].points, sample.evidence.labels >= 0
    # Near copies share a node, and one row speaks for it.
    row_of = torch.full_like(sample.evidence.labels, -1)
    row_of.scatter_reduce_(0, sample.nodes, sample.rows.where(eligible[sample.rows], -1), "amax")
    order = torch.randperm(len(points), generator=random).to(device)
    covered, picks = points[order[:_COVERED]], order[:0]
    while len(picks) < count and len(candidates := order[((row_of >= 0) & ~taken)[order]][:_CANDIDATES]):
        coverage = torch.cat([points[taken] @ covered.T, 0 * covered.T[:1]]).amax(dim=0)
        wanted = min(count - len(picks), _A_ROUND)
        best = candidates[facility_location(covered @ points[candidates].T, coverage, wanted)]
        picks, taken = torch.cat([picks, best]), taken.index_fill(0, best, True)
    rows = row_of[picks]
    if len(rows) < count:  # only copies, and rows outside the sample, are left
        rest = eligible.index_fill(0, rows, False).nonzero()[:, 0]
        rows = torch.cat([rows, rest[torch.randperm(len(rest), generator=random).to(device)]])
    return rows[:count]


def facility_location(similarities: Tensor, coverage: Tensor, count: int) -> list[int]:
    """Columns that each raise most the rows' `coverage`: their similarity to the nearest column so far."""
    excess = (similarities - coverage[:, None]).clamp_(min=0)
    gains, picks = excess.sum(dim=0), []
    for _ in range(min(count, len(gains))):
        picks.append(best := int(gains.argmax()))
        rows = excess[:, best].nonzero()[:, 0]
        before = excess[rows]
        absorbed = before.minimum(before[:, best, None])
        excess[rows] = before - absorbed
        gains -= absorbed.sum(dim=0)
        gains[best] = -torch.inf
    return picks
