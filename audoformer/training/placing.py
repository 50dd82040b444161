"""Put a model and its images on the device."""

from audoformer.data.image_set import ImageSet
from audoformer.data.loaders.decoder import Decoder
from audoformer.data.loaders.loader import Held, Loader, room_to_hold
from audoformer.models.embedding.placing import image_budget, place
from audoformer.models.network import AudoFormer
from audoformer.models.vit_backbone import ViTBackbone
from audoformer.reporting import Reporter
from audoformer.runtime import hardware
from audoformer.runtime.processes import Processes
from audoformer.settings import Settings
from audoformer.training.feeds import PixelFeed, StateFeed
from audoformer_kernels import ema_norm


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
    place(model, settings, device, reporter)
    backbone.grad_checkpoint = settings.grad_checkpoint
    if not settings.reference:
        with reporter.relaying_warnings():
            ema_norm.resolve_backend(device)
    backbone.train_last(settings.train_blocks)
    if isinstance(backbone, ViTBackbone):
        backbone.keeps_attention = runs_adm
    views = 0 if needs_pixels or backbone.state_shape is None else min(settings.cached_views, epochs)
    budget, room = hardware.cache_budget(settings, device), image_budget(settings, device, views)
    how, held = model.preprocessing, images.squares
    name = settings.loader if held is None else "memory"  # which spares DALI's trial
    decoder = Decoder(name, images.sources, [how], device, reporter, room, settings.reference)
    loader = Loader(decoder, None if held is None else Held(held, images.positions))
    if (
        held is None
        and (squares := room_to_hold(name, len(images), how, device, room, processes)) is not None
    ):
        loader.hold(squares, reporter, processes)
    if not views:
        return PixelFeed(loader, settings)
    precision = hardware.choose_precision(settings.precision, device)
    feed = StateFeed(loader, settings, views, backbone, processes, precision)
    feed.fill(budget - loader.held_bytes, images.digests, reporter)
    return feed
