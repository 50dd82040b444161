"""Random views of a batch of model inputs, [N, channels, height, width]. None of them mirrors an image."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.data.transfer import to_device

_SMALLEST_CROP = 0.7  # of the side
_LARGEST_TURN = math.radians(15)


def turned_and_zoomed(images: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """A random crop of each image, turned a little and brought back to the full size."""
    draws = torch.rand(4, len(images), generator=generator)
    scales = 1 - (1 - _SMALLEST_CROP) * draws[0]
    angles = _LARGEST_TURN * (2 * draws[1] - 1)
    across, down = (1 - scales) * (2 * draws[2:] - 1)
    cosines, sines = scales * angles.cos(), scales * angles.sin()
    matrices = torch.stack([cosines, -sines, across, sines, cosines, down], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(to_device(matrices, images.device), list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def relit(images: Tensor) -> Tensor:
    """Each image with another saturation, contrast, brightness and tint.

    The changes are in proportion to the image's own contrast, so they suit dim and bright images alike.
    """

    def uniform(limit: float, channels: int = 1) -> Tensor:
        return to_device(limit * (2 * torch.rand(len(images), channels, 1, 1) - 1), images.device)

    grey = images.mean(dim=1, keepdim=True)
    mean = images.mean(dim=(1, 2, 3), keepdim=True)
    contrast = images.std(dim=(1, 2, 3), keepdim=True)
    saturated = grey + (images - grey) * (1 + uniform(0.3))
    contrasted = mean + (saturated - mean) * uniform(0.2).exp()
    return contrasted + contrast * (uniform(0.2) + uniform(0.075, images.shape[1]))
