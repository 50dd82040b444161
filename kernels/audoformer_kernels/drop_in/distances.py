"""Squared distances between rows, with no N x N x D tensor."""

import torch
from torch import Tensor


def at_least_fp32(rows: Tensor) -> Tensor:
    return rows.to(torch.promote_types(rows.dtype, torch.float32))


def zoomed(*sides: Tensor) -> tuple[Tensor, ...]:
    """Returns a zoom, the power of two that brings the largest value near 1, and each side times the zoom."""
    values = [side.detach().flatten() for side in sides]
    values.append(sides[0].new_zeros(1))  # `amax` refuses an empty tensor.
    largest = at_least_fp32(torch.cat(values)).abs().amax()
    zoom = largest.log2().round().neg().clamp(-126, 126).exp2()
    return zoom, *(at_least_fp32(side) * zoom for side in sides)


def mean_squared_distance(*sides: Tensor, with_diagonal: bool) -> Tensor:
    """The mean squared distance between the pooled rows, with no gradient."""
    rows = at_least_fp32(torch.cat(sides).detach())
    partners = rows.shape[0] if with_diagonal else rows.shape[0] - 1
    mean = 2 * (rows - rows.mean(0)).square().sum() / partners
    return mean.masked_fill(mean.isinf(), torch.nan)  # an infinite bandwidth would give a silent 0


def squared_distances(rows: Tensor) -> Tensor:
    with torch.autocast(rows.device.type, enabled=False):
        centred = at_least_fp32(rows)
        centred = centred - centred.detach().mean(0)
        products = centred @ centred.T
        norms = products.diagonal()  # so that a row's distance from itself is exactly 0
        return (norms[:, None] + norms - 2 * products).clamp_min(0)
