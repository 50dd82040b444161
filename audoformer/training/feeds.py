"""What a model is fed in training: pixels, or the cached output of its frozen blocks."""

import hashlib
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from audoformer.data.loaders.pixels import PixelSource
from audoformer.data.sampling import Crops, centre_crops, even_batches, random_crops
from audoformer.data.transfer import to_device
from audoformer.models.backbone import Backbone, joined
from audoformer.models.embedding.disk_cache import DiskCache, open_cache
from audoformer.models.fingerprint import frozen_fingerprint
from audoformer.models.int8 import frozen_layers_in
from audoformer.reporting import Reporter
from audoformer.runtime.hardware import autocast
from audoformer.runtime.processes import Processes
from audoformer.settings import Settings


class PixelFeed:
    """Gives a new crop of every image in each epoch."""

    gives_state = False

    def __init__(self, loader: PixelSource, settings: Settings) -> None:
        self.loader = loader
        self.settings = settings

    def inputs(self, batches: Sequence[Tensor], epoch: int | None) -> Iterator[Tensor]:
        """One tensor for each batch of indices: augmented for an epoch, or centred if `epoch` is None."""
        return self.loader.inputs(batches, self.view(0 if epoch is None else epoch + 1))

    def view(self, number: int) -> Crops:
        """A crop for every image. View 0 is the centre crop, and the others are random."""
        count = len(self.loader.sources)
        margin = self.loader.preprocessing.margin
        if number == 0:
            return centre_crops(count, margin)
        return random_crops(count, margin, self.settings.flip, self.settings.seed, number)


class StateFeed(PixelFeed):
    """Gives a few fixed views of every image in turn, which have already been through the frozen blocks.

    The output of those blocks is called the state. Images beyond the budget get the same views, computed each
    time, so the budget changes only the speed.
    """

    gives_state = True

    def __init__(
        self,
        loader: PixelSource,
        settings: Settings,
        views: int,
        backbone: Backbone,
        processes: Processes,
        precision: str,
    ) -> None:
        super().__init__(loader, settings)
        self.backbone = backbone
        self.processes = processes
        self.precision = precision
        self._int8_layers = frozen_layers_in(precision, backbone)
        self.views = [self.view(number) for number in range(views)]
        self.cache = torch.empty((views, 0, *(backbone.state_shape or ())), device=processes.device)
        """[views, images, *state_shape], for as many of the first images as the budget allows."""

    def fill(self, budget: int, digests: Sequence[bytes], reporter: Reporter) -> None:
        """Compute the views that fit in `budget` bytes. With --cache-dir, they are kept on the disk too."""
        shape = tuple(self.cache.shape[2:])
        total = len(self.loader.sources)
        bytes_an_image = len(self.views) * math.prod(shape) * self.cache.element_size()
        held = self.processes.minimum(min(total, max(budget, 0) // bytes_an_image))
        if held < total:
            reporter.say(
                f"Caching the views of {held:,} of {total:,} images; --cache-gib makes room for more."
            )
        if held == 0:
            return
        self.cache = self.cache.new_empty((len(self.views), held, *shape))

        disk = None
        if self.settings.cache_dir not in (None, "off"):  # views are too large for the default folder
            fingerprint = frozen_fingerprint(self.backbone, self.loader.preprocessing)
            conditions = [self.loader.decoder.description, self.processes.device.type, self.precision]
            disk = open_cache(self.backbone, fingerprint, shape, conditions, self.settings, reporter)
        for number in range(len(self.views)):
            self._fill_view(number, disk, digests, reporter)

    def inputs(self, batches: Sequence[Tensor], epoch: int | None) -> Iterator[Tensor]:
        everyone = torch.arange(len(self.loader.sources))
        view_of = torch.zeros_like(everyone) if epoch is None else (everyone + epoch) % len(self.views)
        corners = torch.stack([view.corners for view in self.views])[view_of, everyone]
        flips = torch.stack([view.flips for view in self.views])[view_of, everyone]

        held = self.cache.shape[1]
        device = self.processes.device
        missing = [indices[indices >= held] for indices in batches]
        images = self.loader.inputs([indices for indices in missing if len(indices)], Crops(corners, flips))
        for indices, missing_indices in zip(batches, missing, strict=True):
            if len(missing_indices) == len(indices):
                yield self._state(next(images))
                continue
            slots = view_of[indices] * held + indices.clamp(max=held - 1)
            state = self.cache.flatten(0, 1).index_select(0, to_device(slots, device))
            if len(missing_indices):
                places = to_device((indices >= held).nonzero()[:, 0], device)
                state.index_copy_(0, places, self._state(next(images)))
            yield state

    def _fill_view(
        self, number: int, disk: DiskCache | None, digests: Sequence[bytes], reporter: Reporter
    ) -> None:
        """Each process reads or computes its share of every batch, and then gets the others' shares."""
        processes = self.processes
        crops = self.views[number]
        batches = even_batches(
            torch.arange(self.cache.shape[1]), processes.pass_size(self.settings.batch_size)
        )
        shares = [processes.share(batch, math.ceil(len(batch) / processes.size))[0] for batch in batches]

        def keys_of(indices: Tensor) -> list[bytes]:
            return [_view_key(digests[index], crops, index) for index in indices.tolist()]

        def is_on_disk(indices: Tensor) -> bool:
            return disk is not None and all(disk.get(key) is not None for key in keys_of(indices))

        on_disk = [is_on_disk(share) for share in shares]
        to_compute = [share for share, is_there in zip(shares, on_disk, strict=True) if not is_there]
        images = self.loader.inputs(to_compute, crops)
        parts = self.cache[number].split([len(batch) for batch in batches])
        tracked = reporter.track(parts, f"Caching view {number + 1} of {len(self.views)}")
        for part, share, is_there in zip(tracked, shares, on_disk, strict=True):
            if disk and is_there:
                stored = np.array([disk.get(key) for key in keys_of(share)])
                state = to_device(torch.from_numpy(stored), processes.device)
            else:
                state = self._state(next(images))
                if disk:
                    keys = keys_of(share)
                    new = [place for place, key in enumerate(keys) if disk.get(key) is None]
                    disk.add([keys[place] for place in new], state.cpu().numpy()[new])
            part.copy_(processes.gather(state)[: len(part)])

    def _state(self, images: Tensor) -> Tensor:
        with torch.no_grad(), autocast(self.processes.device, self.precision), self._int8_layers:
            return joined([self.backbone.frozen_state(part) for part in self.backbone.chunks(images)]).float()


def _view_key(digest: bytes, crops: Crops, index: int) -> bytes:
    """The key on the disk of one image with one crop."""
    crop = crops.corners[index].tolist(), bool(crops.flips[index])
    return hashlib.sha256(digest + repr(crop).encode()).digest()
