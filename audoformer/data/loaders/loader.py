"""The model's input for batches of indices: decoded in every pass, or once and kept on the device."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import torch
from torch import Tensor

from audoformer.data.loaders.decoder import Decoder
from audoformer.data.pictures import Finding, Picture
from audoformer.data.preprocessing import Preprocessing
from audoformer.data.sampling import Crops
from audoformer.data.transfer import to_device
from audoformer.data.workers import read_ahead
from audoformer.errors import InputError
from audoformer.reporting import Reporter
from audoformer.runtime.processes import ALONE, Processes
from audoformer_kernels.augment import crop_flip_normalise

_DECODED_AT_ONCE = 64


class Held(NamedTuple):
    squares: Tensor
    """[N, side, side, 3] bytes on the device."""
    rows: Tensor
    """Where each image of the set is in them."""


class Loader:
    def __init__(self, decoder: Decoder, held: Held | None = None) -> None:
        self.decoder, self.sources = decoder, decoder.sources
        (self.preprocessing,) = decoder.forms
        self._held = held

    @property
    def name(self) -> str:
        return "memory" if self._held else self.decoder.name

    @property
    def held_bytes(self) -> int:
        return self._held.squares.nbytes if self._held else self.decoder.held_bytes

    def hold(self, squares: Tensor, reporter: Reporter, processes: Processes = ALONE) -> None:
        """Decode every image into `squares`, each process a share."""
        rows, device = torch.arange(len(self.sources)), self.decoder.device
        batches = [
            part for part in rows[processes.rank :: processes.size].split(_DECODED_AT_ONCE) if len(part)
        ]
        for (decoded, _), own in zip(self.squares(batches), reporter.track(batches, "Decoding"), strict=True):
            squares.index_copy_(0, to_device(own, device), decoded)
        self.decoder.release()
        processes.complete(squares, rows % processes.size)
        self._held = Held(squares, rows)

    def squares(self, batches: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """For each batch, [N, side, side, 3] bytes on the device, and which of the N rows are the batch."""
        if self._held:
            yield from ((self._held.squares, self._held.rows[indices]) for indices in batches)
            return
        decoder, order = self.decoder, [at for indices in batches for at in indices.tolist()]
        examiner, ahead = decoder.examiner, decoder.ahead(max(map(len, batches), default=0))
        with closing(
            read_ahead(examiner, self.sources, order, len(order), examiner.slot_bytes, ahead)
        ) as read:
            pictures = (Picture(at, self._sound(at, found), slot[: found.length]) for at, found, slot in read)
            for indices in batches:
                batch = decoder.batch(pictures, len(indices))
                for at, found in zip(batch.positions, batch.findings, strict=True):
                    self._sound(at, found)
                yield batch.squares[0], torch.arange(len(indices))

    def _sound(self, position: int, found: Finding) -> Finding:
        if found.problem is not None:
            raise InputError(f"{self.sources[position]} can no longer be read: {found.problem}")
        return found

    def load(self, batches: Sequence[Tensor], crops: Crops) -> Iterator[Tensor]:
        """`crops` has a row for every image of the set."""
        for indices, (squares, rows) in zip(batches, self.squares(batches), strict=True):
            own = Crops(crops.corners[indices], crops.flips[indices])
            yield model_inputs(squares, rows, own, self.preprocessing, self.decoder.reference)


def model_inputs(squares: Tensor, rows: Tensor, crops: Crops, how: Preprocessing, reference: bool) -> Tensor:
    """[B, channels, height, width], of these `rows` of the squares, with a crop for each."""
    channels = len(how.mean)
    rows, corners, flips = (to_device(part, squares.device) for part in (rows, *crops))
    mean, std = how.mean * (3 // channels), how.std * (3 // channels)
    backend = "reference" if reference else "auto"
    images = crop_flip_normalise(squares, rows, corners, flips, how.image_size, mean, std, backend=backend)
    return images[:, :channels, *how.window].contiguous()


def room_to_hold(
    name: str, count: int, how: Preprocessing, device: torch.device, budget: int, processes: Processes = ALONE
) -> Tensor | None:
    """For the squares of so many images, if --loader and the `budget` of bytes allow it in every process."""
    shape, squares = (count, how.side, how.side, 3), None
    if name == "memory" or (name == "auto" and count * 3 * how.side**2 <= budget):
        try:
            squares = torch.empty(shape, dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError:  # another program may have taken its part of the card
            if name == "memory":
                raise
    return squares if all(processes.collect(squares is not None)) else None
