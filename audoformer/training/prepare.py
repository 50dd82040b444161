"""Put a model, its images and the hardware together, for training or for classifying."""

import importlib.util
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from audoformer.core.outputs import Outputs
from audoformer.data.loaders import Loader, open_loader, require_loader
from audoformer.errors import InputError, TrainingError, first_line
from audoformer.methods.shared.base import Method
from audoformer.model.network import AudoFormer
from audoformer.reporting import Reporter
from audoformer.runtime import hardware
from audoformer.runtime.compiling import compile_encoder
from audoformer.runtime.distributed import World
from audoformer.settings import Settings
from audoformer.training.feeds import PixelFeed, StateFeed
from audoformer.training.loop import Log, Loop
from audoformer.training.runner import Runner
from audoformer_kernels import augment, ema_norm, knn


def check_machine(settings: Settings) -> torch.device:
    """The device, once everything that was asked for by name is known to run on it."""
    device = hardware.choose_device(settings.device)
    hardware.choose_precision(settings.precision, device)
    require_loader(settings.loader)
    if settings.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise InputError("--tensorboard needs TensorBoard: pip install tensorboard")
    if settings.knn != "auto":
        try:
            knn.resolve_backend(device, settings.knn)
        except (ImportError, ValueError) as error:
            raise InputError(f"--knn {settings.knn}: {error}") from error
    return device


@contextmanager
def explaining_failures() -> Iterator[None]:
    """Turn the failures that a flag can avoid into a message that names it."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if exhausted or re.search("out of memory|can't allocate memory", str(error)):
            raise TrainingError(
                "Out of memory. A smaller --batch-size lowers the need. In training, so do "
                "--grad-checkpoint, --train-blocks 2, a smaller --image-size and --cache-gib 0."
            ) from error
        if isinstance(error, torch._dynamo.exc.TorchDynamoException):
            raise TrainingError(f"torch.compile failed ({first_line(error)}). Use --no-compile.") from error
        raise


def open_feed(method: Method, paths: Sequence[Path], world: World, reporter: Reporter) -> PixelFeed:
    """Move the model to its device, and decode and cache what the budget allows."""
    model, settings, device = method.model, method.settings, world.device
    _place(model, settings, device, reporter)
    model.backbone.train_last(settings.train_blocks)
    budget = hardware.cache_budget(settings, device)
    cacheable = model.backbone.frozen_blocks > 0 and not method.needs_pixels
    views = min(settings.cached_views, method.epochs) if cacheable else 0
    if settings.cache_dir is not None and not views:
        reporter.warn(
            "--cache-dir stays empty: views are cached only with --train-blocks, and not by shot++."
        )
    # A cached view saves far more time per byte than a decoded image, so views get most of the budget.
    loader = _open_loader(model, paths, settings, device, budget // 4 if views else budget, reporter)
    if not views:
        return PixelFeed(loader, settings)
    precision = hardware.choose_precision(settings.precision, device)
    feed = StateFeed(loader, settings, views, model.backbone, world, precision)
    feed.fill(budget - loader.held_bytes, reporter)
    return feed


def prepare_training(
    method: Method, feed: PixelFeed, world: World, reporter: Reporter, log: Log
) -> tuple[Loop, dict[str, Any]]:
    """The loop, ready to run, and the back ends that it will run on."""
    model, settings, device = method.model, method.settings, world.device
    precision = hardware.choose_precision(settings.precision, device)
    model.train().requires_grad_(True)
    model.backbone.train_last(settings.train_blocks)
    model.adm_use = method.adm_use
    for module in method.frozen():
        if module is not None:
            module.eval().requires_grad_(False)
    method.start()

    flops = _training_flops(method) / world.size
    compiled = flops > 0 and hardware.should_compile(settings, device, flops)
    backends: dict[str, Any] = {"mmd": None, "knn": None, **method.backends}
    backends |= {"loader": feed.loader.name, "compile": compiled, "precision": precision}

    def compiling_failed(error: Exception) -> None:
        if settings.compile:
            raise error
        reporter.warn(f"Going on without torch.compile, which failed ({first_line(error)}).")
        backends["compile"] = False

    encoder = compile_encoder(model, device, compiling_failed) if compiled else None
    return Loop(method, Runner(model, feed, world, precision, encoder), reporter, log), backends


def classify_images(
    model: AudoFormer, paths: Sequence[Path], settings: Settings, reporter: Reporter
) -> Iterator[Outputs]:
    """The outputs, less the ADM's, a batch at a time and in this process."""
    device = hardware.choose_device(settings.device)
    _place(model.eval(), settings, device, reporter)
    model.adm_use = "never"
    feed = PixelFeed(_open_loader(model, paths, settings, device, 0, reporter), settings)
    runner = Runner(model, feed, World(device), hardware.choose_precision(settings.precision, device))
    return runner.outputs(torch.arange(len(paths)), reporter)


def _place(model: AudoFormer, settings: Settings, device: torch.device, reporter: Reporter) -> None:
    model.to(device)
    model.backbone.reference = settings.reference
    model.backbone.grad_checkpoint = settings.grad_checkpoint
    if not settings.reference:
        with reporter.relaying_warnings():
            ema_norm.resolve_backend(device)
            augment.resolve_backend(device)


def _open_loader(
    model: AudoFormer,
    paths: Sequence[Path],
    settings: Settings,
    device: torch.device,
    budget: int,
    reporter: Reporter,
) -> Loader:
    loader = open_loader(settings.loader, paths, model.preprocessing, device, budget, reporter)
    loader.crop_backend = "reference" if settings.reference else "auto"
    return loader


def _training_flops(method: Method) -> float:
    backbone = method.model.backbone
    weights = sum(weight.numel() for weight in backbone.parameters() if weight.requires_grad)
    return 6.0 * weights * backbone.tokens * len(method.train_indices) * method.epochs
