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
    indices, corners = indices * ~outside, corners * ~outside[:, None]
    windows = images.unfold(1, size, 1).unfold(2, size, 1)  # A view: [image, top, left, 3, size, size].
    crops = windows[indices, corners[:, 0], corners[:, 1]].contiguous()
    crops = torch.where(flips[:, None, None, None], crops.flip(-1), crops)
    batch = crops.to(torch.promote_types(dtype, torch.float32))
    poison = torch.where(outside, torch.nan, 0.0).to(batch.dtype)[:, None, None]
    # Python numbers, because copying a tensor of them to a GPU would stall the host.
    for channel in range(3):
        batch[:, channel].mul_(scales[channel]).add_(poison + shifts[channel])
    return batch.to(dtype)


def crops_outside(images: Tensor, indices: Tensor, corners: Tensor, size: int) -> Tensor:
    count, height, width, _ = images.shape
    tops, lefts = corners.unbind(dim=1)
    negative = (indices < 0) | (tops < 0) | (lefts < 0)
    return negative | (indices >= count) | (tops > height - size) | (lefts > width - size)
