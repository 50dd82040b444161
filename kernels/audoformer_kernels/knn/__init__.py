"""The nearest neighbours by cosine similarity, and labels by their weighted vote."""

from audoformer_kernels.knn.api import KnnVote, knn_search, knn_vote
from audoformer_kernels.knn.backends import resolve_backend

__all__ = ["KnnVote", "knn_search", "knn_vote", "resolve_backend"]
