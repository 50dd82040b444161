"""Decode once and keep the images on the device."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from audoformer.data.checking import map_files
from audoformer.data.loaders.base import Loader
from audoformer.data.preprocessing import Preprocessing
from audoformer.data.transfer import to_device
from audoformer.reporting import Reporter


class MemoryLoader(Loader):
    name = "memory"

    def __init__(
        self, paths: Sequence[Path], preprocessing: Preprocessing, device: torch.device, reporter: Reporter
    ) -> None:
        super().__init__(paths, preprocessing, device)
        self._images = torch.empty((len(paths), self.side, self.side, 3), dtype=torch.uint8, device=device)
        self.held_bytes = self._images.nbytes
        decoded = map_files(preprocessing.read_square, paths)
        for row, square in enumerate(reporter.track(decoded, "Decoding images", len(paths))):
            self._images[row] = torch.from_numpy(square)

    def squares(self, batches: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        for indices in batches:
            yield self._images, to_device(indices, self.device)
