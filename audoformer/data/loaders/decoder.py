"""Gather the workers' images into batches on the device. Pillow has decoded them, or DALI does so here."""

import importlib.util
import io
import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageFile
from torch import Tensor

from audoformer.data.loaders.batches import Batch
from audoformer.data.preprocessing import Preprocessing
from audoformer.data.single_image import ReadImage, SingleImageReader, reduced_side_for
from audoformer.data.sources import Member, Source
from audoformer.data.transfer import to_device
from audoformer.errors import InputError
from audoformer.reporting import Reporter
from audoformer.runtime import hardware
from audoformer.settings import Settings
from audoformer_kernels import augment

if TYPE_CHECKING:
    from audoformer.data.loaders.dali import Dali

_MOST_BYTES_FOR_DALI = 2**31  # enough for images of 3.7 megapixels
_TRIAL_MEAN_ERROR = 2.0  # grey levels; a wrong rotation or channel order is far above it
# Without gradients, a card holds this many batches in the memory of one, and has fewer launches to wait for.
_BATCHES_ON_A_CARD = 4


class _Gathered(NamedTuple):
    """A batch on the host, whose JPEGs DALI is still decoding."""

    batch: Batch
    jpegs: dict[int, ReadImage]
    """By their places in the batch."""
    decoding: Future[list[Any]] | None


class BatchDecoder:
    """Turns a stream of read images into batches on the device."""

    def __init__(
        self,
        preprocessings: Sequence[Preprocessing],
        settings: Settings,
        device: torch.device,
        reporter: Reporter,
        dali_bytes: int | None = None,
    ) -> None:
        """With `dali_bytes`, DALI decodes the JPEGs for which that much memory is enough."""
        self.preprocessings = list(dict.fromkeys(preprocessings))
        self.device = device
        self.reference = settings.reference
        self._settings = settings
        self.reporter = reporter
        self._dali_bytes = dali_bytes
        self._dali = None if dali_bytes is None else _dali(self.preprocessings, device, dali_bytes)
        self.name = "dali" if self._dali else "torch"
        self.held_bytes = dali_bytes or 0
        self.reader = SingleImageReader(
            self.preprocessings,
            is_for_dali=self._dali.takes if self._dali else None,
            reduced_side=None if settings.reference else reduced_side_for(self.preprocessings),
        )

    def for_one_model(self, preprocessing: Preprocessing) -> "BatchDecoder":
        """A decoder for one of the preprocessings, which gives the same pixels for it as this one."""
        decoder = BatchDecoder([preprocessing], self._settings, self.device, self.reporter, self._dali_bytes)
        decoder.reader = replace(decoder.reader, reduced_side=self.reader.reduced_side)
        return decoder

    @property
    def description(self) -> str:
        """All that decides the pixels, apart from the image and the preprocessing."""
        # A program that has set Pillow's flag gets pixels for a cut file, which is a bad file for all others.
        return f"{self.name}, {self.reader.reduced_side}, {ImageFile.LOAD_TRUNCATED_IMAGES}"

    def batch_size_for(self, count: int) -> int:
        """The batch size that splits `count` images evenly, in a pass without gradients."""
        largest = self._settings.batch_size
        if self.device.type == "cuda":
            largest *= _BATCHES_ON_A_CARD
        return math.ceil(count / math.ceil(count / largest)) if count else 1

    def images_ahead(self, batch_size: int) -> int:
        """How many images the workers read while the model runs. On a CPU the model needs every core."""
        return 0 if self.device.type == "cpu" else 2 * batch_size

    def batches(self, images: Iterator[ReadImage], sizes: Iterable[int]) -> Iterator[Batch]:
        """Batches of these sizes, until the images run out. The host does not wait for the copies."""
        waiting: deque[_Gathered] = deque()
        for size in sizes:
            gathered = self._gather(images, size)
            if not gathered.batch.rows and not gathered.batch.cached:
                break
            waiting.append(gathered)
            # DALI decodes one batch while the model works on the one before it.
            if len(waiting) > (1 if self._dali else 0):
                yield self._on_device(waiting.popleft())
        for gathered in waiting:
            yield self._on_device(gathered)

    def release(self) -> None:
        """Hand DALI's memory back. A later batch takes it again."""
        if self._dali:
            self._dali.release()

    def _gather(self, images: Iterator[ReadImage], size: int) -> _Gathered:
        """Take the next batch from the workers, and start DALI on its JPEGs."""
        batch = Batch([], {})
        for preprocessing in self.preprocessings:
            shape = (size, preprocessing.side, preprocessing.side, 3)
            is_pinned = self.device.type == "cuda"
            batch.pixels[preprocessing] = torch.empty(shape, dtype=torch.uint8, pin_memory=is_pinned)
        jpegs = {}
        for_dali = []
        for image in images:
            if not image.info.data_bytes:
                batch.cached[image.row] = image.info
                continue
            if image.info.jpeg_size:
                jpegs[len(batch.rows)] = image
                for_dali.append((image.data.copy(), image.info.jpeg_size))
            else:
                self._put(batch, len(batch.rows), image.data)
            batch.rows.append(image.row)
            batch.infos.append(image.info)
            if len(batch.rows) == size:
                break
        return _Gathered(batch, jpegs, self._dali.start(for_dali) if self._dali and jpegs else None)

    def _put(self, batch: Batch, place: int, data: np.ndarray) -> None:
        for pixels, resized in zip(batch.pixels.values(), self.reader.resized_images_in(data), strict=True):
            pixels.numpy()[place] = resized

    def _on_device(self, gathered: _Gathered) -> Batch:
        batch, jpegs, _ = gathered
        by_dali = self._wait_for_dali(gathered)
        if by_dali and len(jpegs) == len(batch.rows):
            return replace(batch, pixels=by_dali)
        pixels = {
            preprocessing: on_host[: len(batch.rows)].to(self.device, non_blocking=self.device.type == "cuda")
            for preprocessing, on_host in batch.pixels.items()
        }
        for preprocessing, decoded in by_dali.items():
            pixels[preprocessing].index_copy_(0, to_device(torch.tensor(list(jpegs)), self.device), decoded)
        return replace(batch, pixels=pixels)

    def _wait_for_dali(self, gathered: _Gathered) -> dict[Preprocessing, Tensor]:
        """DALI's pixels. If it fails there are none: Pillow fills the batch, and finds any bad file."""
        batch, jpegs, decoding = gathered
        if self._dali is None or decoding is None:
            return {}
        try:
            return self._dali.pixels_of(decoding)
        except (RuntimeError, MemoryError) as error:
            cause = " ".join(str(error).split())[:300]
        read_by_pillow = replace(self.reader, is_for_dali=None)
        buffer = np.zeros(self.reader.buffer_bytes, np.uint8)
        for place, image in jpegs.items():
            image.info.problem = read_by_pillow(image.source, buffer).problem
            self._put(batch, place, buffer)
        if not any(image.info.problem for image in jpegs.values()):
            self._dali.give_up()
            self._dali.release()
            self._dali_bytes = None
            self.reporter.warn(f"Going on without DALI, which failed ({cause}).")
        return {}


def open_decoder(
    sources: Sequence[Source],
    preprocessings: Sequence[Preprocessing],
    settings: Settings,
    device: torch.device,
    reporter: Reporter,
    shares_budget: bool = False,
) -> BatchDecoder:
    """The decoder that --loader asks for. If it `shares_budget` with kept images, DALI gets half."""
    tries_dali = settings.loader == "auto" and device.type == "cuda" and _suits_dali(sources, preprocessings)
    # On a card, DALI and the crop kernel are each tried on a small case first. Both take time to start.
    with reporter.relaying_warnings(), ThreadPoolExecutor(1) as thread:
        dali_trial = thread.submit(dali_problem, preprocessings, device) if tries_dali else None
        if not settings.reference:
            augment.resolve_backend(device)
    uses_dali = settings.loader == "dali"
    if dali_trial:
        problem = dali_trial.result()
        if problem:
            reporter.warn(f"Not using DALI, because {problem}.")
        uses_dali = problem is None
    if not uses_dali:
        return BatchDecoder(preprocessings, settings, device, reporter)
    budget = hardware.cache_budget(settings, device) // (2 if shares_budget else 1)
    return BatchDecoder(preprocessings, settings, device, reporter, min(budget, _MOST_BYTES_FOR_DALI))


def dali_installed() -> bool:
    return all(importlib.util.find_spec(name) for name in ("nvidia", "nvidia.dali"))


def require_loader(name: str) -> None:
    if name == "dali" and not dali_installed():
        raise InputError("--loader dali needs DALI, which comes with the `gpu` extra.")


def dali_problem(preprocessings: Sequence[Preprocessing], device: torch.device) -> str | None:
    """Why DALI cannot be trusted on this device, if it cannot. It is tried on one small JPEG."""
    blotches = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(blotches).resize((400, 300)).save(file, "JPEG")
    image = Image.open(file)
    jpeg = np.frombuffer(file.getvalue(), np.uint8).copy(), image.size
    try:
        dali = _dali(preprocessings, device, 0)
        decoded = dali.pixels_of(dali.start([jpeg]))
        by_dali = {preprocessing: pixels.cpu().float() for preprocessing, pixels in decoded.items()}
    except Exception as error:
        return f"it failed on a small case ({type(error).__name__}: {error})"
    for preprocessing, pixels in by_dali.items():
        if (pixels - torch.tensor(preprocessing.resized(image))).abs().mean() > _TRIAL_MEAN_ERROR:
            return "its pixels differ from Pillow's"
    return None


def _suits_dali(sources: Sequence[Source], preprocessings: Sequence[Preprocessing]) -> bool:
    def may_be_jpeg(source: Source) -> bool:
        if isinstance(source, Path):
            return source.suffix.lower() in (".jpg", ".jpeg")
        return isinstance(source, Member)

    only_resizes = all(preprocessing.is_plain_resize for preprocessing in preprocessings)
    return only_resizes and any(map(may_be_jpeg, sources)) and dali_installed()


def _dali(preprocessings: Sequence[Preprocessing], device: torch.device, most_bytes: int) -> "Dali":
    from audoformer.data.loaders.dali import Dali

    return Dali(preprocessings, device, most_bytes)
