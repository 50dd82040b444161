"""The lengths of rows, including rows so large or small that their squares overflow or underflow."""

import torch
from torch import Tensor

from audoformer_kernels.transforms import is_plain_eager, is_transformed

# Values between this and its inverse can be squared and summed in fp32.
_LARGEST_SAFE = 1e12


def with_lengths(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the rows and their [..., 1] lengths. The length of a row of zeros is given as 1.

    A very large or small row is first rescaled by a power of two, which leaves its cosines unchanged.
    """
    # This shortcut branches on the values, which would make the host wait for a GPU, and cannot be traced.
    if rows.is_cpu and rows.numel() and is_plain_eager(rows) and not is_transformed():
        lengths = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
        if lengths.min() > 1 / _LARGEST_SAFE and lengths.max() < _LARGEST_SAFE:
            return rows, lengths
    largest = torch.linalg.vector_norm(rows.detach(), torch.inf, dim=-1, keepdim=True)
    scales = torch.where(largest < 1 / _LARGEST_SAFE, 2.0**80, 1.0)
    scales = torch.where(largest > _LARGEST_SAFE, 2.0**-80, scales)
    rows = rows * scales
    return rows, torch.linalg.vector_norm(rows, dim=-1, keepdim=True).masked_fill(largest == 0, 1)


def unit_rows(rows: Tensor) -> Tensor:
    rows, lengths = with_lengths(rows)
    return rows / lengths
