"""Put a model on its device, and say how much room its decoded images get there."""

import torch

from audoformer.models.network import AudoFormer
from audoformer.reporting import Reporter
from audoformer.runtime import hardware
from audoformer.settings import Settings
from audoformer_kernels import augment


def image_budget(settings: Settings, device: torch.device, views: int | None = None) -> int:
    """The part of the cache budget for decoded images. Until the `views` are known, the settings tell."""
    if views is None:
        views = min(settings.cached_views, settings.epochs) * (settings.train_blocks is not None)
    # A cached view saves far more time per byte than a decoded image, so views get most of the budget.
    return hardware.cache_budget(settings, device) // (4 if views else 1)


def place(model: AudoFormer, settings: Settings, device: torch.device, reporter: Reporter) -> None:
    model.to(device).backbone.reference = settings.reference
    if not settings.reference:
        with reporter.relaying_warnings():
            augment.resolve_backend(device)
