"""Ranks neighbours and counts their votes in integers, so that ties break alike in every back end."""

import torch
from torch import Tensor

LOW_BITS = 0x7FFFFFFF
WEIGHT_SCALE = 2.0**36
_SCORES_AT_ONCE = 1 << 22


def pack(similarity: Tensor, tie_breaker: Tensor) -> Tensor:
    """Packs each fp32 similarity and its non-negative tie-breaker into one int64 key.

    A key is larger if its similarity is larger or, for equal similarities, if its tie-breaker is smaller.
    """
    bits = (similarity + 0.0).view(torch.int32)  # Adding zero turns -0.0 into 0.0.
    return torch.add(LOW_BITS - tie_breaker, _flip_negatives(bits).long(), alpha=1 << 32)


def unpack(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The similarities and the tie-breakers that `pack` was given."""
    return _flip_negatives((keys >> 32).int()).view(torch.float32), LOW_BITS - (keys & LOW_BITS)


def _flip_negatives(bits: Tensor) -> Tensor:
    """Maps a float's bits to an integer of the same order, and back."""
    return bits ^ ((bits >> 31) & LOW_BITS)


def mark_missing(similarities: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Puts NaN and -1 where no neighbour was found, which a search shows by a similarity far below -1."""
    missing = similarities < -2
    return similarities.masked_fill(missing, torch.nan), ids.masked_fill(missing, -1)


def tally(similarities: Tensor, labels: Tensor, num_classes: int, temperature: float) -> Tensor:
    """Each query's winning class, or -1 if it has no neighbour. Its neighbours must come nearest first."""
    weights = ((similarities - similarities[:, :1]) / temperature).exp_().nan_to_num_()
    step = max(1, _SCORES_AT_ONCE // num_classes)
    winners = []
    # Integer sums do not depend on the order of addition, so a GPU repeats them and ties stay exact.
    for voters, votes in zip(labels.split(step), (weights * WEIGHT_SCALE).long().split(step), strict=True):
        scores = labels.new_zeros(len(voters), num_classes).scatter_add_(1, voters.clamp(min=0), votes)
        winners.append(scores.argmax(dim=1))
    return torch.cat(winners).masked_fill_(labels[:, 0] < 0, -1)
