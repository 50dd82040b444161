"""What a guide makes of the target's images. It sees each of them once."""

from pathlib import Path

import torch
from torch import Tensor

from audoformer.data.image_set import ImageSet
from audoformer.encoders.guides import Guide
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
    network = guide.network
    how, precision = network.preprocessing, choose_precision(settings.precision, world.device)
    embeddings = torch.empty(len(images), network.backbone.embedding_width, device=world.device)

    def name() -> str:
        return cache_name(
            ("guide", how, how.library, precision), images.digests, network.backbone.parameters()
        )

    def encode() -> None:
        reporter.say(f"Asking the guide, {settings.guide}")
        embeddings.copy_(encode_all(network, images, settings, world, reporter).embeddings)

    DiskCache(cache, world.peers, reporter).fill(embeddings, name, encode)
    return guide.evidence(embeddings)
