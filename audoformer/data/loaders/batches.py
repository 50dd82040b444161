"""Batches of resized images on the device, which is the one form in which pixels reach a model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from audoformer.data.preprocessing import Preprocessing
from audoformer.data.sampling import Crops
from audoformer.data.single_image import ImageInfo, IsCached
from audoformer.data.transfer import to_device
from audoformer.runtime.processes import Processes
from audoformer_kernels.augment import crop_flip_normalise


@dataclass
class Batch:
    rows: list[int]
    """The place of each image among all those that are being read."""
    pixels: dict[Preprocessing, Tensor]
    """For each preprocessing, the resized images as [len(rows), side, side, 3] bytes."""
    infos: list[ImageInfo] = field(default_factory=list)
    """What the first reading of each image showed."""
    cached: dict[int, ImageInfo] = field(default_factory=dict)
    """By their rows, further images that were not decoded, because their embeddings are cached."""


@dataclass(frozen=True)
class Batches:
    """A stream of batches. Under `torchrun`, each process iterates over its own share of the images."""

    read: Callable[[IsCached | None], Iterator[Batch]]
    """Starts the stream. Files that are cached are not decoded."""
    device: torch.device
    processes: Processes
    owners: Tensor
    """For each row, the rank of the process that reads it."""
    decoded_by: str = ""
    """Names all that decides the pixels, apart from the image and the preprocessing."""

    def __iter__(self) -> Iterator[Batch]:
        return self.read(None)

    @property
    def image_count(self) -> int:
        """The number of rows in all the processes together."""
        return len(self.owners)

    def share_results(self, table: Tensor) -> None:
        """Each process has filled the rows of its own images in `table`, and now gets the other rows."""
        self.processes.complete(table, self.owners)


def model_inputs(
    pixels: Tensor, rows: Tensor, crops: Crops, preprocessing: Preprocessing, reference: bool
) -> Tensor:
    """Crop, flip and normalise these `rows` of resized images. The result is [B, channels, height, width]."""
    device = pixels.device
    channels = len(preprocessing.mean)
    # A grey image is stored as three equal channels.
    mean = preprocessing.mean * (3 // channels)
    std = preprocessing.std * (3 // channels)
    images = crop_flip_normalise(
        pixels,
        to_device(rows, device),
        to_device(crops.corners, device),
        to_device(crops.flips, device),
        preprocessing.image_size,
        mean,
        std,
        backend="reference" if reference else "auto",
    )
    return images[:, :channels, *preprocessing.window].contiguous()
