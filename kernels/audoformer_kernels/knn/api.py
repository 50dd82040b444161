"""`knn_search` and `knn_vote`: their argument checks, their registered ops and the vote's module."""

import torch
from torch import Tensor, nn

from audoformer_kernels.knn import backends, reference
from audoformer_kernels.knn.lengths import unit_rows
from audoformer_kernels.transforms import is_plain_eager, is_transformed

torch.library.define(
    "audoformer::knn_search",
    "(Tensor queries, Tensor bank, int k, Tensor? exclude, str backend) -> (Tensor, Tensor)",
    tags=[torch.Tag.pt2_compliant_tag],
)
torch.library.impl("audoformer::knn_search", "default", backends.search)
torch.library.define(
    "audoformer::knn_vote",
    "(Tensor queries, Tensor bank, Tensor bank_labels, int num_classes, int k, float temperature, "
    "str backend) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
torch.library.impl("audoformer::knn_vote", "default", backends.vote)


@torch.library.register_fake("audoformer::knn_vote")
def _fake_labels(queries: Tensor, *_: object) -> Tensor:
    return queries.new_empty(queries.shape[0], dtype=torch.int64)


@torch.library.register_fake("audoformer::knn_search")
def _fake_neighbours(queries: Tensor, bank: Tensor, k: int, *_: object) -> tuple[Tensor, Tensor]:
    similarities = queries.new_empty(queries.shape[0], k, dtype=reference.working_dtype(queries, bank))
    return similarities, torch.empty_like(similarities, dtype=torch.int64)


def knn_search(
    queries: Tensor, bank: Tensor, k: int, *, exclude: Tensor | None = None, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Each query's `k` nearest bank rows by cosine similarity, without the matrix of all pairs.

    Ties go to the earlier row. A bank row that is not finite is never returned.

    Args:
        queries: [Q, D] features.
        bank: [N, D] features.
        k: at most N, or N - 1 with `exclude`.
        exclude: [Q] integers: the bank row that each query may not return, such as its own; -1 for none.
        backend: "auto", "reference", "torch", "cpu", "triton" or "faiss".

    Returns:
        [Q, k] similarities, the best first, and their int64 rows. The similarities are fp32, or float64 if an
        input is, and differentiable. Where the query is not finite or no row is left, they are NaN and -1.
    """
    if exclude is None:
        _check_tensors(queries, bank)
        most = bank.shape[0]
    else:
        _check_tensors(queries, bank, exclude=exclude)
        if exclude.dtype == torch.bool:
            raise TypeError("exclude must be integers, a bank row for each query, and not a mask")
        if exclude.shape != queries.shape[:1]:
            raise ValueError(f"there are {queries.shape[0]} queries, but exclude is {tuple(exclude.shape)}")
        most = bank.shape[0] - 1
    if not 1 <= k <= most:
        raise ValueError(f"k must be from 1 to {most}, the bank rows that a query may return, got {k}")
    if _can_skip_dispatcher(queries, bank):
        return backends.search(queries, bank, k, exclude, backend)
    similarities, index = torch.ops.audoformer.knn_search(
        queries.detach(), bank.detach(), k, exclude, backend
    )
    if _needs_derivatives(queries, bank):
        # The search has no derivative, so autograd is given the cosines of the pairs that it chose.
        # The added term is zero, and brings only their derivative.
        neighbours = bank[index].where(index[:, :, None] >= 0, 0.0)
        unit_queries = unit_rows(queries[:, None].to(similarities.dtype))
        unit_neighbours = unit_rows(neighbours.to(similarities.dtype))
        cosines = (unit_queries * unit_neighbours).sum(dim=2)
        similarities = similarities + (cosines - cosines.detach())
    return similarities, index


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
        backend: "auto", "reference", "torch", "cpu", "triton" or "faiss".

    Returns:
        [Q] int64 labels; -1 where the query is not finite or no row can vote.
    """
    _check_tensors(queries, bank, bank_labels=bank_labels)
    if bank_labels.shape != bank.shape[:1]:
        raise ValueError(f"bank has {bank.shape[0]} rows, but bank_labels is {tuple(bank_labels.shape)}")
    if num_classes < 1 or k < 1 or not temperature > 0:
        raise ValueError(
            f"num_classes, k and temperature must be positive, got {num_classes}, {k} and {temperature}"
        )
    if _can_skip_dispatcher(queries, bank):
        return backends.vote(queries, bank, bank_labels, num_classes, k, temperature, backend)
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


def _needs_derivatives(queries: Tensor, bank: Tensor) -> bool:
    return is_transformed() or (torch.is_grad_enabled() and (queries.requires_grad or bank.requires_grad))


def _can_skip_dispatcher(queries: Tensor, bank: Tensor) -> bool:
    """Whether the back end can be called directly, which is quicker than through the registered op."""
    return is_plain_eager(queries, bank) and not _needs_derivatives(queries, bank)


def _check_tensors(queries: Tensor, bank: Tensor, **integers: Tensor) -> None:
    """Checks the two matrices of features, and the integer tensors that are given by name."""
    tensors = {"queries": queries, "bank": bank, **integers}
    if not all(isinstance(value, Tensor) for value in tensors.values()):
        kinds = ", ".join(type(value).__name__ for value in tensors.values())
        raise TypeError(f"{', '.join(tensors)} must be tensors, got {kinds}")
    if queries.ndim != 2 or bank.ndim != 2 or not 0 < queries.shape[1] == bank.shape[1]:
        raise ValueError(
            "queries and bank must be matrices of one non-zero width, "
            f"got {tuple(queries.shape)} and {tuple(bank.shape)}"
        )
    if any(value.device != queries.device for value in tensors.values()):
        devices = ", ".join(str(value.device) for value in tensors.values())
        raise ValueError(f"{', '.join(tensors)} must be on one device, got {devices}")
    if not (queries.is_floating_point() and bank.is_floating_point()):
        raise TypeError(f"queries and bank must be floating point, got {queries.dtype} and {bank.dtype}")
    for name, values in integers.items():
        if values.is_floating_point():
            raise TypeError(f"{name} must be integers, got {values.dtype}")
