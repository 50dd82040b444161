"""What a guide makes of the target's images. It sees each of them once."""

from pathlib import Path

import torch
from torch import Tensor

from audoformer.data.image_set import ImageSet
from audoformer.encoders.guides import Guide
from audoformer.processes import is_writer
from audoformer.reporting import Reporter
from audoformer.runtime.distributed import World
from audoformer.runtime.hardware import choose_precision
from audoformer.settings import Settings
from audoformer.training.disk_cache import DiskCache, cache_name
from audoformer.training.inference import encode_all


def guide_evidence(
    guide: Guide, images: ImageSet, settings: Settings, cache: str | Path, world: World, reporter: Reporter
) -> dict[str, Tensor]:
    """Only the embeddings are cached, so other class names or another prompt cost no pass."""
    network, disk = guide.network, DiskCache(cache)
    how, precision = network.preprocessing, choose_precision(settings.precision, world.device)
    name = cache_name(("guide", how, how.library, precision), images.digests, network.backbone.parameters())
    embeddings = torch.empty(len(images), network.backbone.embedding_width, device=world.device)
    # The processes encode together, so either all read the cache or none does.
    if not world.least(int(disk.read(name, embeddings))):
        reporter.say(f"Asking the guide, {settings.guide}")
        embeddings = encode_all(network, images, settings, world, reporter).embeddings
        if is_writer():
            disk.write(name, embeddings, reporter)
    return guide.evidence(embeddings)
