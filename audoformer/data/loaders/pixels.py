"""A set's pixels after its first reading: from memory if they are kept, else from the files."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing

import torch
from torch import Tensor

from audoformer.data.loaders.batches import Batch, Batches, model_inputs
from audoformer.data.loaders.decoder import BatchDecoder
from audoformer.data.preprocessing import Preprocessing
from audoformer.data.sampling import Crops, centre_crops
from audoformer.data.single_image import ImageInfo, IsCached, ReadImage
from audoformer.data.sources import Source
from audoformer.data.transfer import to_device
from audoformer.data.workers import read_images
from audoformer.errors import InputError
from audoformer.runtime.processes import ALONE, Processes


class KeptPixels:
    """Room on the device for the resized images of a whole set. It fills up as they are decoded."""

    def __init__(self, count: int, side: int, device: torch.device) -> None:
        self._pixels = torch.empty((count, side, side, 3), dtype=torch.uint8, device=device)
        self._is_filled = torch.zeros(count, dtype=torch.bool)
        self._slots = torch.arange(count)
        self.nbytes = self._pixels.nbytes

    @property
    def is_full(self) -> bool:
        return bool(self._is_filled[self._slots].all())

    def has(self, indices: Tensor) -> Tensor:
        return self._is_filled[self._slots[indices]]

    def add(self, indices: Tensor, pixels: Tensor) -> None:
        slots = self._slots[indices]
        self._pixels.index_copy_(0, to_device(slots, pixels.device), pixels)
        self._is_filled[slots] = True

    def get(self, indices: Tensor) -> Tensor:
        return self._pixels.index_select(0, to_device(self._slots[indices], self._pixels.device))

    def reorder(self, order: Tensor) -> None:
        """From now on, index i means the image that had the index `order[i]`. No pixels are moved."""
        self._slots = self._slots[order]


def room_to_keep(
    loader: str, count: int, preprocessing: Preprocessing, device: torch.device, budget: int
) -> KeptPixels | None:
    """Room for `count` resized images, if --loader and the `budget` of bytes allow it."""
    if loader == "memory":
        return KeptPixels(count, preprocessing.side, device)
    if loader != "auto" or count * 3 * preprocessing.side**2 > budget:
        return None
    try:
        return KeptPixels(count, preprocessing.side, device)
    except torch.OutOfMemoryError:  # another program may have taken its part of the card
        return None


class PixelSource:
    """Gives any of a set's images again, by their indices, resized for one model.

    Pixels never pass between processes. A process decodes for itself what it has not kept.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        decoder: BatchDecoder,
        kept: KeptPixels | None = None,
        processes: Processes = ALONE,
        owners: Tensor | None = None,
        infos: Sequence[ImageInfo] = (),
    ) -> None:
        """For each image: the rank of the process that embeds it, and what its first reading showed."""
        self._infos = infos
        self.sources = sources
        self.decoder = decoder
        (self.preprocessing,) = decoder.preprocessings
        self.kept = kept
        self._processes = processes
        self._owners = torch.arange(len(sources)) % processes.size if owners is None else owners

    @property
    def name(self) -> str:
        """As --loader names it."""
        return "memory" if self.kept else self.decoder.name

    @property
    def held_bytes(self) -> int:
        return self.decoder.held_bytes + (self.kept.nbytes if self.kept else 0)

    def batches(self, indices: Tensor | None = None) -> Batches:
        """These images, or all of them, for `embed`. Its row i will be that of `indices[i]`."""
        chosen = torch.arange(len(self.sources)) if indices is None else indices.cpu()
        owners = self._owners[chosen]
        own_rows = (owners == self._processes.rank).nonzero()[:, 0]
        size = self.decoder.batch_size_for(len(own_rows))
        parts = [own_rows[part * size : (part + 1) * size] for part in range(math.ceil(len(own_rows) / size))]

        def read(_: IsCached | None) -> Iterator[Batch]:
            resized = self.resized([chosen[rows] for rows in parts])
            for rows, pixels in zip(self.decoder.reporter.track(parts, "Embedding"), resized, strict=True):
                infos = [self._infos[index] for index in chosen[rows].tolist()] if self._infos else []
                yield Batch(rows.tolist(), {self.preprocessing: pixels}, infos)

        return Batches(read, self.decoder.device, self._processes, owners, self.decoder.description)

    def inputs(self, batches: Sequence[Tensor], crops: Crops | None = None) -> Iterator[Tensor]:
        """The model's input for each batch of indices.

        `crops` has a row for every image of the set. Without it, each image gets its centre crop.
        """
        if crops is None:
            crops = centre_crops(len(self.sources), self.preprocessing.margin)
        for indices, pixels in zip(batches, self.resized(batches), strict=True):
            own_crops = Crops(crops.corners[indices], crops.flips[indices])
            rows = torch.arange(len(indices))
            yield model_inputs(pixels, rows, own_crops, self.preprocessing, self.decoder.reference)

    def resized(self, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        """For each batch of indices, the resized images as [B, side, side, 3] bytes on the device."""
        kept = self.kept
        if kept is None:
            yield from self._decoded(batches)
            return
        missing = [indices[~kept.has(indices)] for indices in batches]
        decoded = self._decoded([indices for indices in missing if len(indices)])
        for indices, missing_indices in zip(batches, missing, strict=True):
            if len(missing_indices):
                kept.add(missing_indices, next(decoded))
                if kept.is_full:
                    self.decoder.release()
            yield kept.get(indices)

    def _decoded(self, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        order = [index for indices in batches for index in indices.tolist()]
        ahead = self.decoder.images_ahead(max(map(len, batches), default=0))
        with closing(read_images(self.decoder.reader, self.sources, order, ahead)) as images:
            for batch in self.decoder.batches(self._all_readable(images), map(len, batches)):
                for index, info in zip(batch.rows, batch.infos, strict=True):
                    self._require_readable(index, info)  # DALI may have found a fault since
                yield batch.pixels[self.preprocessing]

    def _all_readable(self, images: Iterator[ReadImage]) -> Iterator[ReadImage]:
        for image in images:
            self._require_readable(image.row, image.info)
            yield image

    def _require_readable(self, index: int, info: ImageInfo) -> None:
        if info.problem is not None:
            raise InputError(f"{self.sources[index]} can no longer be read: {info.problem}")
