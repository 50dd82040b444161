"""Fused drop-in ops for domain adaptation. Importing them loads nothing but torch."""

from .ema_norm import add_ema_norm
from .knn import KnnVote, knn_search, knn_vote
from .mmd import CMKMMDLoss, MKMMDLoss, cmk_mmd, mk_mmd

__all__ = [
    "CMKMMDLoss",
    "KnnVote",
    "MKMMDLoss",
    "add_ema_norm",
    "cmk_mmd",
    "knn_search",
    "knn_vote",
    "mk_mmd",
]
