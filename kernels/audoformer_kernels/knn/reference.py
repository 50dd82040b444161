"""The neighbour search and vote in plain PyTorch, in fp32 or, given float64 rows, in float64."""

import torch
from torch import Tensor

from audoformer_kernels.knn.lengths import unit_rows

_SIMILARITIES_AT_ONCE = 1 << 24


def working_dtype(queries: Tensor, bank: Tensor) -> torch.dtype:
    return torch.promote_types(torch.promote_types(queries.dtype, bank.dtype), torch.float32)


def knn_search(queries: Tensor, bank: Tensor, k: int, exclude: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each query's best similarities and their rows. An excluded or non-finite pair gets minus infinity."""
    dtype = working_dtype(queries, bank)
    bank = unit_rows(bank.to(dtype))
    row_numbers = torch.arange(len(bank), device=bank.device)
    similarities, indices = [], []
    step = max(1, _SIMILARITIES_AT_ONCE // len(bank))
    for start in range(0, len(queries), step):
        with torch.autocast(bank.device.type, enabled=False):
            similarity = unit_rows(queries[start : start + step].to(dtype)) @ bank.T
        similarity.nan_to_num_(-torch.inf)
        if exclude is not None:
            similarity.masked_fill_(row_numbers == exclude[start : start + step, None], -torch.inf)
        # Sorting by row, and then stably by similarity, puts the earlier of two equal rows first.
        index = _first_top_k(similarity, k)[1].sort().values
        nearest, order = similarity.gather(1, index).sort(descending=True, stable=True)
        similarities.append(nearest)
        indices.append(index.gather(1, order))
    return torch.cat(similarities), torch.cat(indices)


def knn_vote(
    queries: Tensor, bank: Tensor, labels: Tensor, num_classes: int, k: int, temperature: float
) -> Tensor:
    can_vote = (labels >= 0) & bank.isfinite().all(dim=1)
    labels, by_class = labels[can_vote].sort(stable=True)
    if len(labels) == 0:
        return labels.new_full((len(queries),), -1)
    dtype = working_dtype(queries, bank)
    bank = unit_rows(bank[can_vote][by_class].to(dtype))

    winners = []
    for chunk in queries.split(max(1, _SIMILARITIES_AT_ONCE // len(bank))):
        with torch.autocast(bank.device.type, enabled=False):
            similarity = unit_rows(chunk.to(dtype)).nan_to_num() @ bank.T
        nearest, index = _first_top_k(similarity, min(k, len(bank)))
        weights = (nearest / temperature).softmax(dim=1)
        scores = weights.new_zeros(len(chunk), num_classes)
        # One rank at a time, so that equal votes add up to equal sums.
        for rank in range(index.shape[1]):
            scores.scatter_add_(1, labels[index[:, rank, None]], weights[:, rank, None])
        winners.append(scores.argmax(dim=1))
    return torch.cat(winners).masked_fill(~queries.isfinite().all(dim=1), -1)


def _first_top_k(similarity: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`topk`, except that a tie for the last place goes to the earlier column."""
    values, index = similarity.topk(min(k + 1, similarity.shape[1]))
    if values.shape[1] > k:
        tied = values[:, k - 1] == values[:, k]
        index[tied] = similarity[tied].argsort(descending=True, stable=True)[:, : k + 1]
    return values[:, :k], index[:, :k]
