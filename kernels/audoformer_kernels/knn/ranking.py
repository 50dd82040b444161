"""Packs a similarity and a tie-breaker into one int64, so that `topk` has only one right answer."""

import torch
from torch import Tensor

_LOW_BITS = 0x7FFFFFFF


def pack(similarity: Tensor, tie_breaker: Tensor) -> Tensor:
    """Keys that rise with the fp32 `similarity` and, among equals, fall with the non-negative tie-breaker."""
    bits = (similarity + 0.0).view(torch.int32)  # Adding zero turns -0.0 into 0.0.
    return torch.add(_LOW_BITS - tie_breaker, _flip_negatives(bits).long(), alpha=1 << 32)


def unpack(keys: Tensor) -> tuple[Tensor, Tensor]:
    return _flip_negatives((keys >> 32).int()).view(torch.float32), _LOW_BITS - (keys & _LOW_BITS)


def _flip_negatives(bits: Tensor) -> Tensor:
    """Maps a float's bits to an integer of the same order, and back."""
    return bits ^ ((bits >> 31) & _LOW_BITS)
