"""Labels by a weighted vote of the nearest neighbours."""

from audoformer_kernels.knn.api import KnnVote, knn_vote
from audoformer_kernels.knn.backends import resolve_backend

__all__ = ["KnnVote", "knn_vote", "resolve_backend"]
