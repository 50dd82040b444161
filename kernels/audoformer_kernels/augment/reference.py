"""`crop_flip_normalise` in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor


def crop_flip_normalise(
    images: Tensor,
    indices: Tensor,
    corners: Tensor,
    flips: Tensor,
    size: int,
    scales: Sequence[float],
    shifts: Sequence[float],
    dtype: torch.dtype,
) -> Tensor:
    outside = crops_outside(images, indices, corners, size)
    # A crop that lies outside is read from the first image's corner, and is set to NaN below.
    indices = indices.masked_fill(outside, 0)
    corners = corners.masked_fill(outside[:, None], 0)
    steps = torch.arange(size, device=images.device)
    strips = images[indices[:, None], corners[:, :1] + steps]
    columns = corners[:, 1:] + torch.where(flips[:, None], size - 1 - steps, steps)
    crops = strips.permute(0, 3, 1, 2).gather(3, columns[:, None, None].expand(-1, 3, size, -1))
    batch = crops.to(torch.promote_types(dtype, torch.float32), memory_format=torch.contiguous_format)
    nan_if_outside = torch.where(outside, torch.nan, 0.0).to(batch.dtype)[:, None, None]
    # Python numbers, because copying a tensor of them to a GPU would stall the host.
    for channel in range(3):
        batch[:, channel].mul_(scales[channel]).add_(nan_if_outside + shifts[channel])
    return batch.to(dtype)


def crops_outside(images: Tensor, indices: Tensor, corners: Tensor, size: int) -> Tensor:
    count, height, width, _ = images.shape
    tops, lefts = corners.unbind(dim=1)
    negative = (indices < 0) | (tops < 0) | (lefts < 0)
    return negative | (indices >= count) | (tops > height - size) | (lefts > width - size)
