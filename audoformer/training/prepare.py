"""Make a loop for a method: what trains, in which precision, and whether it is compiled."""

from typing import Any

from audoformer.errors import TrainingError, first_line
from audoformer.methods.shared.base import Method
from audoformer.model.backbone import Backbone
from audoformer.reporting import Reporter
from audoformer.runtime import hardware
from audoformer.runtime.compiling import CompiledEncoder
from audoformer.runtime.distributed import World
from audoformer.training.feeds import PixelFeed
from audoformer.training.loop import Log, Loop
from audoformer.training.runner import Runner


def prepare_training(
    method: Method, feed: PixelFeed, world: World, reporter: Reporter, log: Log
) -> tuple[Loop, dict[str, Any]]:
    """The loop, ready to run, and the back ends that it will run on."""
    model, settings, device = method.model, method.settings, world.device
    precision = hardware.choose_precision(settings.precision, device)
    model.train().requires_grad_(True)
    model.backbone.train_last(settings.train_blocks)
    if not method.epochs:
        model.backbone.requires_grad_(False)
    if precision == "int8" and settings.guide is None and not _has_frozen_linears(model.backbone):
        reporter.warn(
            "--precision int8 has no effect: it is for a transformer's frozen blocks, and for guides."
        )
        precision = "fp32"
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
            raise TrainingError(f"torch.compile failed ({first_line(error)}). Use --no-compile.") from error
        reporter.warn(f"Going on without torch.compile, which failed ({first_line(error)}).")
        backends["compile"] = False

    encoder = CompiledEncoder(model, world, precision, compiling_failed) if compiled else None
    return Loop(method, Runner(model, feed, world, precision, encoder), reporter, log), backends


def _has_frozen_linears(backbone: Backbone) -> bool:
    return any(weight.ndim == 2 and not weight.requires_grad for weight in backbone.parameters())


def _training_flops(method: Method) -> float:
    images = len(method.train_indices) * method.epochs
    return images and images * method.model.backbone.training_flops()
