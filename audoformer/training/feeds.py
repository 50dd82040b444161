"""What the model is fed: pixels, or the cached output of its frozen blocks."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from audoformer.data.loaders.pixels import PixelSource
from audoformer.data.sampling import Crops, centre_crops, even_batches, random_crops
from audoformer.data.transfer import to_device
from audoformer.models.backbone import Backbone, joined
from audoformer.models.int8 import frozen_layers_in
from audoformer.models.vit_backbone import ViTBackbone
from audoformer.reporting import Reporter
from audoformer.runtime.hardware import autocast
from audoformer.runtime.processes import Processes
from audoformer.settings import Settings
from audoformer.training.disk_cache import DiskCache, cache_name


class PixelFeed:
    """A new crop of every image each epoch."""

    gives_state = False

    def __init__(self, loader: PixelSource, settings: Settings) -> None:
        self.loader = loader
        self.settings = settings

    def inputs(self, batches: Sequence[Tensor], epoch: int | None) -> Iterator[Tensor]:
        """One tensor a batch: augmented for a training epoch, or centred if `epoch` is None."""
        return self.loader.inputs(batches, self.view(0 if epoch is None else epoch + 1))

    def view(self, number: int) -> Crops:
        count, margin = len(self.loader.sources), self.loader.preprocessing.margin
        if number == 0:
            return centre_crops(count, margin)
        return random_crops(count, margin, self.settings.flip, self.settings.seed, number)


class StateFeed(PixelFeed):
    """A few fixed views of every image, the centre crop among them, already through the frozen blocks.

    Images beyond the budget get the same views, computed each time: the budget changes only the speed.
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
        self._frozen_layers = frozen_layers_in(precision, backbone)
        self.views = [self.view(number) for number in range(views)]
        self.cache = torch.empty((views, 0, *(backbone.state_shape or ())), device=processes.device)

    def fill(self, budget: int, digests: Sequence[bytes], reporter: Reporter) -> None:
        processes, shape, total = self.processes, self.cache.shape[2:], len(self.loader.sources)
        held = processes.minimum(min(total, max(budget, 0) // (4 * math.prod(shape) * len(self.views))))
        if held < total:
            reporter.say(
                f"Caching the views of {held:,} of {total:,} images; --cache-gib makes room for more."
            )
        if held == 0:
            return
        self.cache = self.cache.new_empty((len(self.views), held, *shape))
        folder = self.settings.cache_dir
        for number, (cache, crops) in enumerate(zip(self.cache, self.views, strict=True), 1):
            compute = partial(
                self._compute, cache, crops, reporter, f"Caching view {number} of {len(self.views)}"
            )
            if folder in (None, "off"):
                compute()
            else:
                name = partial(self._name, crops, digests[:held])
                DiskCache(str(folder), processes, reporter).fill(cache, name, compute)

    def _name(self, crops: Crops, digests: Sequence[bytes]) -> str:
        backbone, how = self.backbone, self.loader.preprocessing
        shape = (
            (backbone.vit, backbone.decay) if isinstance(backbone, ViTBackbone) else (backbone, how.library)
        )
        frozen = [weight for weight in backbone.parameters() if not weight.requires_grad]
        facts = *shape, how, self.loader.decoder.name == "dali", self.precision
        return cache_name(facts, digests, [*crops, *frozen, *backbone.buffers()])

    def _compute(self, cache: Tensor, crops: Crops, reporter: Reporter, description: str) -> None:
        batches = even_batches(torch.arange(len(cache)), self.processes.pass_size(self.settings.batch_size))
        own = [
            self.processes.share(indices, math.ceil(len(indices) / self.processes.size))[0]
            for indices in batches
        ]
        parts = cache.split([len(indices) for indices in batches])
        loaded = self.loader.inputs(own, crops)
        for part, images in zip(reporter.track(parts, description), loaded, strict=True):
            part.copy_(self.processes.gather(self._state(images))[: len(part)])

    def inputs(self, batches: Sequence[Tensor], epoch: int | None) -> Iterator[Tensor]:
        everyone = torch.arange(len(self.loader.sources))
        view_of = torch.zeros_like(everyone) if epoch is None else (everyone + epoch) % len(self.views)
        crops = Crops(*(torch.stack(tables)[view_of, everyone] for tables in zip(*self.views, strict=True)))
        held, device = self.cache.shape[1], self.processes.device
        missing = [indices[indices >= held] for indices in batches]
        streamed = self.loader.inputs([indices for indices in missing if len(indices)], crops)
        for indices, misses in zip(batches, missing, strict=True):
            if len(misses) == len(indices):
                yield self._state(next(streamed))
                continue
            slots = view_of[indices] * held + indices.clamp(max=held - 1)
            state = self.cache.flatten(0, 1).index_select(0, to_device(slots, device))
            if len(misses):
                rows = to_device((indices >= held).nonzero()[:, 0], device)
                state.index_copy_(0, rows, self._state(next(streamed)))
            yield state

    def _state(self, images: Tensor) -> Tensor:
        with torch.no_grad(), autocast(self.processes.device, self.precision), self._frozen_layers:
            return joined([self.backbone.frozen_state(part) for part in self.backbone.chunks(images)]).float()
