"""The one training loop, for the source stage and for every adaptation method."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from audoformer.core.outputs import Outputs
from audoformer.data.sampling import training_batches
from audoformer.errors import TrainingError
from audoformer.reporting import Reporter
from audoformer.runs.migrations import upgraded_attributes
from audoformer.runtime.signals import HeldSignals
from audoformer.training.checkpoints import Trigger, flattened, nested
from audoformer.training.meter import Meter
from audoformer.training.method_state import kept, refilled
from audoformer.training.methods.banks import as_bank_rows
from audoformer.training.methods.base import Adaptation
from audoformer.training.optimiser import Optimiser
from audoformer.training.plan import STOP, Plan
from audoformer.training.runner import Batch
from audoformer.training.stepping import Stepper

# Reading a loss makes the host wait for the device, so it is done only this often and at an epoch's end.
_STEPS_BETWEEN_LOGS = 50

Log = Callable[[dict[str, Any]], None]
Save = Callable[["Loop", Trigger], None]
"""Offered a checkpoint."""


class Loop:
    before: Outputs
    """The outputs for the plan's `eval_indices` from before training."""
    bank: Outputs | None = None

    def __init__(self, plan: Plan, stepper: Stepper, reporter: Reporter, log: Log) -> None:
        self.plan = plan
        self.stepper = stepper
        self.runner = runner = stepper.runner
        self.reporter = reporter
        self.log = log
        self.steps_per_epoch = len(self._batches(0))
        self.total_steps = plan.epochs * self.steps_per_epoch
        self.stopped_early = False
        self.optimiser = Optimiser(
            plan, stepper.own_parameters, self.total_steps, runner.processes.device, runner.precision
        )

    def run(self, save: Save, resumed: Mapping[str, Tensor] | None = None) -> None:
        """Train, from the start or from a `state`."""
        if resumed is None:
            self.start()
            save(self, Trigger.NOW)
        else:
            self._restore(resumed)
        with (
            self.reporter.counting("Training", self.total_steps, self.optimiser.steps) as advance,
        ):
            while self.optimiser.steps < self.total_steps and not self.stopped_early:
                self._steps_until_signalled(
                    self.epoch(self.optimiser.steps // self.steps_per_epoch), save, advance
                )

    def _steps_until_signalled(self, steps: Iterator[None], save: Save, advance: Callable[[], None]) -> None:
        with HeldSignals() as signals:
            for _ in steps:
                advance()
                # Every process has to stop after the same step.
                if stop := -self.runner.processes.minimum(-signals.received):
                    signals.received = stop
                    save(self, Trigger.NOW)
                    return
                save(self, Trigger.STEP if self.optimiser.steps % self.steps_per_epoch else Trigger.EPOCH)

    def state(self) -> dict[str, Tensor]:
        """All that the steps to come depend on. Batches, crops and random draws follow from the step."""
        model = self.plan.model.changing_state()
        if not torch.stack([tensor.isfinite().all() for tensor in model.values()]).all():
            raise self._diverged("model")
        parts = {
            "model": model,
            "optimiser": self.optimiser.state(),
            "before": self.before,
            "bank": self.bank,
        }
        return flattened(parts | {"method": self.stepper.state.saved()})

    def _restore(self, state: Mapping[str, Tensor]) -> None:
        parts, method = nested(state, self.runner.processes.device), self.plan.method
        self.plan.model.load_state_dict(parts["model"], strict=False)
        self.optimiser.restore(parts["optimiser"])
        self.before, self.bank = parts["before"], parts.get("bank")
        if "method" in parts:
            self.stepper.state.restore(parts["method"])
        elif earlier := parts.get("earlier_method"):
            vars(method).update(upgraded_attributes(earlier, kept(method), self.stepper.state.made, refilled))

    def start(self) -> None:
        """One pass gives both the outputs from before and the first refresh."""
        self.before = self.plan.first_outputs or self.observe(self.plan.eval_indices)
        self._refresh(0)

    def epoch(self, epoch: int) -> Iterator[None]:
        """Refresh at once, unless the epoch is under way, and return its remaining steps."""
        done = self.optimiser.steps % self.steps_per_epoch
        if epoch > 0 and done == 0:
            self._refresh(epoch)
        return iter(()) if self.stopped_early else self._steps(epoch, done)

    def _steps(self, epoch: int, done: int) -> Iterator[None]:
        started, batches = time.perf_counter(), self.runner.batches(self._batches(epoch), epoch, done)
        meter = Meter(self.runner.processes.device)
        for number, batch in enumerate(meter.timing(batches), done + 1):
            meter.add(self.step(batch), len(batch.indices))
            if number % _STEPS_BETWEEN_LOGS == 0 or number == self.steps_per_epoch:
                figures = self._log_steps(epoch, meter)
            yield
        left = (time.perf_counter() - started) / (number - done) * (self.total_steps - self.optimiser.steps)
        self.reporter.say(
            f"  epoch {epoch + 1}/{self.plan.epochs}: loss {figures['loss']:.3f}, "
            f"{figures['images_per_second']:,.0f} images/s, {figures['data_wait']:.0%} waiting for data, "
            f"{timedelta(seconds=round(left))} left"
        )

    def step(self, batch: Batch) -> dict[str, Tensor]:
        with self.stepper.training():
            losses = self.stepper.losses(batch, self.bank, self.optimiser.steps, self.total_steps)
            self.optimiser.step(losses["loss"], lambda: self.runner.embeddings(batch))
        return losses

    def _batches(self, epoch: int) -> list[Tensor]:
        settings = self.plan.settings
        return training_batches(self.plan.train_indices, settings.batch_size, settings.seed, epoch)

    def observe(self, indices: Tensor) -> Outputs:
        outputs = self.runner.observe(indices, self.reporter)
        if not all(part.isfinite().all() for part in outputs.present().values()):
            raise self._diverged("model's output")
        return outputs

    def _refresh(self, epoch: int) -> None:
        plan = self.plan
        figures = plan.validate(epoch, self.observe) if plan.validate else {}
        self.stopped_early = any(self.runner.processes.collect(STOP in figures))
        if isinstance(plan.method, Adaptation):
            if self.bank is None:
                self.bank = as_bank_rows(self.before)
            # A method that makes images of its own may never run the batch as it is.
            elif plan.method.needs_pixels or not plan.settings.live_banks:
                self.bank = as_bank_rows(self.observe(plan.eval_indices))
            figures |= (plan.describe(self.bank) if plan.describe else {}) | self.stepper.refresh(
                epoch, self.bank
            )
        if figures:
            self.log({"event": "refresh", "epoch": epoch, "step": self.optimiser.steps, **figures})

    def _log_steps(self, epoch: int, meter: Meter) -> dict[str, float]:
        figures = meter.read()
        if not math.isfinite(figures["loss"]):
            raise self._diverged("loss")
        position = {"event": "step", "epoch": epoch, "step": self.optimiser.steps}
        self.log({**position, **self.optimiser.rates, **figures})
        return figures

    def _diverged(self, what: str) -> TrainingError:
        return TrainingError(
            f"The {what} is not finite at step {self.optimiser.steps}, so no model was saved, and the last "
            "good checkpoint stays. Try a lower --lr or --precision fp32, with --overwrite."
        )
