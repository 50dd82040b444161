"""Make a loop for a method: what trains, in which precision, and whether it is compiled."""

from typing import Any

from audoformer.errors import TrainingError, first_line
from audoformer.reporting import Reporter
from audoformer.runtime import hardware
from audoformer.runtime.processes import Processes
from audoformer.training.compiling import CompiledEncoder
from audoformer.training.feeds import PixelFeed
from audoformer.training.loop import Log, Loop
from audoformer.training.methods.base import Adaptation
from audoformer.training.plan import Plan
from audoformer.training.runner import Runner
from audoformer.training.stepping import Stepper


def prepare_training(
    plan: Plan, feed: PixelFeed, processes: Processes, reporter: Reporter, log: Log, backends: dict[str, Any]
) -> Loop:
    """The loop, ready to run in the precision that `backends` names. Notes there whether it is compiled."""
    model, settings, precision = plan.model, plan.settings, backends["precision"]
    model.train().requires_grad_(True)
    model.backbone.train_last(settings.train_blocks)
    model.adm_use = plan.adm_use
    for module in (model.classifier, model.adm, model.masks) if isinstance(plan.method, Adaptation) else ():
        if module is not None:
            module.eval().requires_grad_(False)
    stepper = Stepper(plan, processes.device)
    flops = len(plan.train_indices) * plan.epochs * model.backbone.training_flops() / processes.size
    backends["compile"] = compiled = flops > 0 and hardware.should_compile(settings, processes.device, flops)

    def compiling_failed(error: Exception) -> None:
        if settings.compile:
            raise TrainingError(f"torch.compile failed ({first_line(error)}). Use --no-compile.") from error
        reporter.warn(f"Going on without torch.compile, which failed ({first_line(error)}).")
        backends["compile"] = False

    encoder = CompiledEncoder(model, processes, precision, compiling_failed) if compiled else None
    stepper.runner = Runner(model, feed, processes, precision, encoder)
    return Loop(plan, stepper, reporter, log)
