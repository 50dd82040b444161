"""Fused drop-in ops for domain adaptation. Importing them loads nothing but torch."""

from .drop_in import GaussianKernel, LMMD_loss, LMMDLoss, MMDLoss, MultipleKernelMaximumMeanDiscrepancy
from .ema_norm import add_ema_norm
from .knn import KnnVote, knn_search, knn_vote
from .mmd import CMKMMDLoss, MKMMDLoss, cmk_mmd, mk_mmd

__all__ = [
    "CMKMMDLoss",
    "GaussianKernel",
    "KnnVote",
    "LMMDLoss",
    "LMMD_loss",
    "MKMMDLoss",
    "MMDLoss",
    "MultipleKernelMaximumMeanDiscrepancy",
    "add_ema_norm",
    "cmk_mmd",
    "knn_search",
    "knn_vote",
    "mk_mmd",
]
