"""Decode once and keep the images on the device."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from audoformer.data.checking import are_files, map_files
from audoformer.data.decoding import Source
from audoformer.data.image_set import Decoded
from audoformer.data.loaders.base import Loader
from audoformer.data.preprocessing import Preprocessing
from audoformer.data.transfer import to_device
from audoformer.reporting import Reporter


class MemoryLoader(Loader):
    name = "memory"

    def __init__(
        self,
        sources: Sequence[Source],
        preprocessing: Preprocessing,
        device: torch.device,
        reporter: Reporter,
        decoded: Decoded | None,
    ) -> None:
        """`decoded` has the pictures, if they were kept when the images were checked."""
        super().__init__(sources, preprocessing, device)
        self._images, self._rows = decoded or self._decode(reporter)
        self._images = self._images.to(device)
        self.held_bytes = self._images.nbytes

    def _decode(self, reporter: Reporter) -> Decoded:
        count = len(self.sources)
        images = torch.empty((count, self.side, self.side, 3), dtype=torch.uint8, device=self.device)
        squares = map_files(self.preprocessing.read_square, self.sources, are_files(self.sources))
        for row, square in enumerate(reporter.track(squares, "Decoding images", count)):
            images[row] = torch.from_numpy(square)
        return Decoded(images, torch.arange(count))

    def squares(self, batches: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        for indices in batches:
            yield self._images, to_device(self._rows[indices], self.device)
