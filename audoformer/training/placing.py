"""Put a model and its images on the device."""

from audoformer.data.image_set import ImageSet
from audoformer.data.loaders.decoder import open_decoder
from audoformer.data.loaders.pixels import PixelSource, room_to_keep
from audoformer.models.network import AudoFormer
from audoformer.models.vit_backbone import ViTBackbone
from audoformer.reporting import Reporter
from audoformer.runtime import hardware
from audoformer.runtime.processes import Processes
from audoformer.settings import Settings
from audoformer.training.feeds import PixelFeed, StateFeed
from audoformer_kernels import ema_norm


def views_to_cache(model: AudoFormer, settings: Settings, epochs: int, needs_pixels: bool = False) -> int:
    """For how many views of each image a feed is to cache the frozen blocks' output."""
    if needs_pixels or model.backbone.state_shape is None:
        return 0
    return min(settings.cached_views, epochs)


def open_feed(
    model: AudoFormer,
    images: ImageSet,
    settings: Settings,
    processes: Processes,
    reporter: Reporter,
    epochs: int,
    needs_pixels: bool = False,
    runs_adm: bool = False,
) -> PixelFeed:
    """Move the model to its device, and decode and cache what the budget allows for so many `epochs`."""
    backbone, device = model.backbone, processes.device
    model.to(device)
    backbone.reference = settings.reference
    backbone.grad_checkpoint = settings.grad_checkpoint
    if runs_adm and not settings.reference:  # only the ADM's capture of attention uses this op
        with reporter.relaying_warnings():
            ema_norm.resolve_backend(device)
    backbone.train_last(settings.train_blocks)
    if isinstance(backbone, ViTBackbone):
        backbone.keeps_attention = runs_adm
    views = views_to_cache(model, settings, epochs, needs_pixels)
    loader = images.pixels
    if loader is None:
        decoder = open_decoder(
            images.sources, [model.preprocessing], settings, device, reporter, shares_budget=True
        )
        loader = PixelSource(images.sources, decoder)
    budget = hardware.cache_budget(settings, device)
    if loader.kept is None:
        room = hardware.image_budget(settings, device, views) - loader.decoder.held_bytes
        loader.kept = room_to_keep(settings.loader, len(images), model.preprocessing, device, room)
    if not views:
        return PixelFeed(loader, settings)
    precision = hardware.choose_precision(settings.precision, device)
    feed = StateFeed(loader, settings, views, backbone, processes, precision)
    feed.fill(budget - loader.held_bytes, images.digests, reporter)
    return feed
