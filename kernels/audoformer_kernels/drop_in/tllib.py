"""TLlib's `MultipleKernelMaximumMeanDiscrepancy` and `GaussianKernel`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..mmd import mk_mmd
from ..mmd.reference import zoomed_bandwidths
from .distances import mean_squared_distance, squared_distances, zoomed

# TLlib's own class is fused too, so that only the loss's import has to change.
_GAUSSIANS = {
    f"{place}.GaussianKernel" for place in (__name__, "tllib.modules.kernels", "dalib.modules.kernels")
}


class GaussianKernel(nn.Module):
    """TLlib's kernel `exp(-d^2 / (2 sigma^2))`.

    With `track_running_stats`, `sigma^2` is `alpha` times each call's mean `d^2`.
    """

    def __init__(
        self, sigma: float | None = None, track_running_stats: bool = True, alpha: float = 1.0
    ) -> None:
        super().__init__()
        if sigma is None and not track_running_stats:
            raise ValueError("a GaussianKernel needs a sigma, or track_running_stats=True")
        self.sigma_square = None if sigma is None else torch.tensor(sigma**2, device="cpu")
        self.track_running_stats = track_running_stats
        self.alpha = alpha

    def forward(self, X: Tensor) -> Tensor:
        """The whole matrix, for losses such as JAN's that need it."""
        (bandwidth,), (rows,) = _prepared([self], X)
        return (-squared_distances(rows) / bandwidth).exp()


class MultipleKernelMaximumMeanDiscrepancy(nn.Module):
    """The unbiased MMD of the summed `kernels`, or its linear-time estimate, plus `2 / (n - 1)`."""

    def __init__(self, kernels: Sequence[nn.Module], linear: bool = False) -> None:
        super().__init__()
        self.kernels = kernels
        self.linear = linear

    def forward(self, z_s: Tensor, z_t: Tensor) -> Tensor:
        n = z_s.shape[0]
        if z_s.shape != z_t.shape or z_s.ndim < 2 or n < 2:
            shapes = f"{tuple(z_s.shape)} and {tuple(z_t.shape)}"
            raise ValueError(f"z_s and z_t must have one shape, with 2 or more rows, got {shapes}")
        if not all(f"{type(k).__module__}.{type(k).__name__}" in _GAUSSIANS for k in self.kernels):
            return self._from_matrices(torch.cat([z_s, z_t]), n) + 2 / (n - 1)
        bandwidths, (x, y) = _prepared(self.kernels, z_s.flatten(1), z_t.flatten(1))
        if self.linear:
            rows = torch.cat([x, y])
            first, second = _neighbouring_pairs(n, x.device)
            distances = (rows[first] - rows[second]).square().sum(2)
            loss = _linear_estimate(torch.stack([(-distances / width).exp() for width in bandwidths]).sum(0))
        else:
            loss = len(bandwidths) * mk_mmd(x, y, bandwidths=bandwidths, unbiased=True)
        return loss + 2 / (n - 1)

    def _from_matrices(self, rows: Tensor, n: int) -> Tensor:
        matrix = torch.stack([kernel(rows) for kernel in self.kernels]).sum(0)
        if self.linear:
            return _linear_estimate(matrix[_neighbouring_pairs(n, rows.device)])
        within = matrix[:n, :n].sum() + matrix[n:, n:].sum() - matrix.trace()
        return within / (n * (n - 1)) - matrix[:n, n:].mean() - matrix[n:, :n].mean()


def _prepared(kernels: Sequence[Any], *given: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Returns each kernel's bandwidth, `2 sigma^2`, and the rows, both rescaled so that no square overflows.

    It also updates the `sigma_square` of each kernel that has `track_running_stats`.
    """
    zoom, *sides = zoomed(*given)
    mean = mean_squared_distance(*sides, with_diagonal=True)
    mean = mean.masked_fill(mean == 0, 1.0)  # identical rows, for which any bandwidth gives the same
    bandwidths = []
    for kernel in kernels:
        if kernel.track_running_stats:
            bandwidths.append(2 * kernel.alpha * mean)
            kernel.sigma_square = kernel.alpha * mean / zoom / zoom
        else:
            # Copying a CPU tensor to a GPU would make the host wait, but passing a number does not.
            square = kernel.sigma_square
            square = square if square.device == zoom.device else float(square)
            bandwidths.append(zoomed_bandwidths(2 * square, zoom))
    return bandwidths, sides


def _neighbouring_pairs(n: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The first and second rows of the pairs in the linear-time estimate, as two [4, n] tensors.

    Each row is paired with the next: within the source, within the target, and across in both directions.
    """
    own = torch.arange(n, device=device)
    following = own.roll(-1)
    first = torch.stack([own, own + n, own, following])
    second = torch.stack([following, following + n, following + n, own + n])
    return first, second


def _linear_estimate(values: Tensor) -> Tensor:
    # With two rows a side, both ways across are the same pairs, which TLlib counts once.
    across = values[2] if values.shape[1] == 2 else values[2] + values[3]
    return (values[0] + values[1] - across).mean()
