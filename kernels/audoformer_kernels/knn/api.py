"""`knn_vote`: its argument checks, its registered op and its module."""

import torch
from torch import Tensor, nn

from audoformer_kernels.knn import backends

torch.library.define(
    "audoformer::knn_vote",
    "(Tensor queries, Tensor bank, Tensor bank_labels, int num_classes, int k, float temperature, "
    "str backend) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
torch.library.impl("audoformer::knn_vote", "default", backends.run)


@torch.library.register_fake("audoformer::knn_vote")
def _fake_labels(queries: Tensor, *_: object) -> Tensor:
    return queries.new_empty(queries.shape[0], dtype=torch.int64)


def knn_vote(
    queries: Tensor,
    bank: Tensor,
    bank_labels: Tensor,
    num_classes: int,
    *,
    k: int = 5,
    temperature: float = 0.07,
    backend: str = "auto",
) -> Tensor:
    """Labels each query by the vote of its `k` nearest bank rows by cosine similarity.

    Each neighbour's vote weighs softmax(similarity / temperature), and ties go to the lower class. A bank
    row that is labelled -1 or is not finite never votes; if fewer than `k` rows can vote, they all do.

    Args:
        queries: [Q, D] features.
        bank: [N, D] features.
        bank_labels: [N] integers below `num_classes`.
        backend: "auto", "reference", "torch" or "faiss".

    Returns:
        [Q] int64 labels; -1 where the query is not finite or no row can vote.
    """
    _check_tensors(queries, bank, bank_labels)
    if num_classes < 1 or k < 1 or not temperature > 0:
        raise ValueError(
            f"num_classes, k and temperature must be positive, got {num_classes}, {k} and {temperature}"
        )
    return torch.ops.audoformer.knn_vote(
        queries.detach(), bank.detach(), bank_labels, num_classes, k, temperature, backend
    )


class KnnVote(nn.Module):
    """`knn_vote` with its settings fixed."""

    def __init__(
        self, num_classes: int, *, k: int = 5, temperature: float = 0.07, backend: str = "auto"
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.k = k
        self.temperature = temperature
        self.backend = backend

    def forward(self, queries: Tensor, bank: Tensor, bank_labels: Tensor) -> Tensor:
        return knn_vote(
            queries,
            bank,
            bank_labels,
            self.num_classes,
            k=self.k,
            temperature=self.temperature,
            backend=self.backend,
        )


def _check_tensors(queries: Tensor, bank: Tensor, bank_labels: Tensor) -> None:
    if not all(isinstance(value, Tensor) for value in (queries, bank, bank_labels)):
        kinds = ", ".join(type(value).__name__ for value in (queries, bank, bank_labels))
        raise TypeError(f"queries, bank and bank_labels must be tensors, got {kinds}")
    if queries.ndim != 2 or bank.ndim != 2 or queries.shape[1] != bank.shape[1] or bank.shape[1] == 0:
        raise ValueError(
            "queries and bank must be matrices of one non-zero width, "
            f"got {tuple(queries.shape)} and {tuple(bank.shape)}"
        )
    if bank_labels.shape != bank.shape[:1]:
        raise ValueError(f"bank has {bank.shape[0]} rows, but bank_labels is {tuple(bank_labels.shape)}")
    if not queries.device == bank.device == bank_labels.device:
        raise ValueError(
            "queries, bank and bank_labels must be on one device, "
            f"got {queries.device}, {bank.device} and {bank_labels.device}"
        )
    if not (queries.is_floating_point() and bank.is_floating_point()):
        raise TypeError(f"queries and bank must be floating point, got {queries.dtype} and {bank.dtype}")
    if bank_labels.is_floating_point():
        raise TypeError(f"bank_labels must be integers, got {bank_labels.dtype}")
