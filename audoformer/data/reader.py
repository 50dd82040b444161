"""From a list of images to batches of pixels, and then to an `ImageSet`. Each file is read once."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import repeat

import torch

from audoformer.data.checking import ImageChecker
from audoformer.data.image_set import ImageSet, Listing, image_set_of
from audoformer.data.loaders.batches import Batch, Batches
from audoformer.data.loaders.decoder import open_decoder
from audoformer.data.loaders.pixels import KeptPixels, PixelSource, room_to_keep
from audoformer.data.preprocessing import Preprocessing
from audoformer.data.single_image import IsCached
from audoformer.data.sources import File
from audoformer.reporting import Reporter
from audoformer.runtime import hardware
from audoformer.settings import Settings


class ImageReader:
    """The first reading of a `Listing`: iterate over its `batches` once, and then call `finish`."""

    def __init__(
        self,
        listing: Listing,
        preprocessings: Sequence[Preprocessing],
        settings: Settings,
        device: torch.device,
        reporter: Reporter,
        keep_pixels: bool = False,
        for_inference: bool = False,
    ) -> None:
        """The first preprocessing is the model's own, and any other is a guide's.

        With `keep_pixels`, the model's resized images stay on the device for later passes, if they fit.

        `for_inference` promises that nothing is learnt from the images and nothing is cached. They then come
        in the listed order, and the batches stop at a bad file that is sure to end the job.
        """
        self._listing = listing
        self._preprocessing = preprocessings[0]
        self._settings = settings
        self._reporter = reporter
        self._for_inference = for_inference
        self._checker = ImageChecker(listing.sources, listing.options, reporter)
        self._decoder = open_decoder(listing.sources, preprocessings, settings, device, reporter, keep_pixels)
        self.loader = "memory" if settings.loader == "memory" else self._decoder.name
        """The way of reading, as --loader names it."""

        self._kept: KeptPixels | None = None
        # A review shows a dataset's items again, and they can be slow to get, or different each time.
        has_items = not all(isinstance(source, File) for source in listing.sources)
        if not for_inference and (keep_pixels or has_items or settings.loader == "memory"):
            budget = hardware.image_budget(settings, device) - self._decoder.held_bytes
            self._kept = room_to_keep(
                settings.loader, len(listing.sources), self._preprocessing, device, budget
            )

    @property
    def keeps_pixels(self) -> bool:
        """Whether the resized images stay on the device, so that a later pass need not decode them."""
        return self._kept is not None

    def batches(self) -> Batches:
        """The good images. Their rows are those of the listing."""
        checker = self._checker
        decoder = self._decoder
        return Batches(self._read, decoder.device, checker.processes, checker.owners, decoder.description)

    def finish(self) -> ImageSet:
        """The set of the good images. All the bad ones are named here, in one error or in warnings."""
        self._decoder.release()
        readable = self._checker.finish(self._settings.skip_bad)
        images = image_set_of(self._listing, readable, self._reporter)
        if self._kept:
            self._kept.reorder(images.positions)
        decoder = self._decoder.for_one_model(self._preprocessing)
        owners = self._checker.owners[images.positions]
        infos = [self._checker.infos[row] for row in images.positions.tolist()]
        pixels = PixelSource(images.sources, decoder, self._kept, self._checker.processes, owners, infos)
        return replace(images, pixels=pixels)

    def _read(self, is_cached: IsCached | None) -> Iterator[Batch]:
        checker = self._checker
        decoder = self._decoder
        count = len(self._listing.sources)
        if count > self._settings.batch_size and not self._for_inference:
            self._reporter.say(f"Reading {count:,} images")
        size = decoder.batch_size_for(len(checker.own_rows))
        reader = replace(decoder.reader, is_cached=is_cached)
        images = checker.good_images(reader, decoder.images_ahead(size), as_listed=self._for_inference)
        if self._for_inference and not self._settings.skip_bad:
            # After a bad file the rest are still read, so that the error can name all the bad ones.
            images = (image for image in images if not checker.found_bad)
        for batch in decoder.batches(images, repeat(size)):
            if self._kept and batch.rows:
                self._kept.add(torch.tensor(batch.rows), batch.pixels[self._preprocessing])
            yield batch
