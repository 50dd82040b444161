"""The one training loop, for the source stage and for every adaptation method."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from audoformer.core.outputs import Outputs
from audoformer.data.sampling import training_batches
from audoformer.errors import TrainingError
from audoformer.methods.shared.base import Method
from audoformer.model.heap import keeping_freed_memory
from audoformer.reporting import Reporter
from audoformer.runtime.signals import HeldSignals
from audoformer.training.checkpoints import Trigger, flattened, nested
from audoformer.training.meter import Meter
from audoformer.training.optimiser import Optimiser
from audoformer.training.runner import Batch, Runner

# Reading a loss makes the host wait for the device, so it is done only this often and at an epoch's end.
_STEPS_BETWEEN_LOGS = 50

Log = Callable[[dict[str, Any]], None]
Save = Callable[["Loop", Trigger], None]
"""Offered a checkpoint."""
Assess = Callable[[Outputs, Outputs], dict[str, Any]]
"""Figures for the log, from the first outputs and the latest."""


class Loop:
    before: Outputs
    """The outputs for the method's `eval_indices` from before training."""

    def __init__(self, method: Method, runner: Runner, reporter: Reporter, log: Log) -> None:
        self.method = method
        self.runner = runner
        self.reporter = reporter
        self.log = log
        self.assess: Assess | None = None
        self.steps_per_epoch = len(self._batches(0))
        self.total_steps = method.epochs * self.steps_per_epoch

    @cached_property
    def optimiser(self) -> Optimiser:
        return Optimiser(self.method, self.total_steps, self.runner.precision)

    def run(self, save: Save, resumed: Mapping[str, Tensor] | None = None) -> Outputs:
        """Train, from the start or from a `state`, and return the outputs for the method's `eval_indices`."""
        if self.total_steps == 0:
            self.before = self._observe()
            return self.method.finish(lambda: self.before)
        if resumed is None:
            self.start()
            save(self, Trigger.NOW)
        else:
            self._restore(resumed)
        with (
            keeping_freed_memory(self.method.device),
            self.reporter.counting("Training", self.total_steps, self.optimiser.steps) as advance,
        ):
            while self.optimiser.steps < self.total_steps:
                self._steps_until_signalled(
                    self.epoch(self.optimiser.steps // self.steps_per_epoch), save, advance
                )
        return self.method.finish(self._observe)

    def _steps_until_signalled(self, steps: Iterator[None], save: Save, advance: Callable[[], None]) -> None:
        with HeldSignals() as signals:
            for _ in steps:
                advance()
                # Every process has to stop after the same step.
                if stop := -self.runner.world.least(-signals.received):
                    signals.received = stop
                    save(self, Trigger.NOW)
                    return
                save(self, Trigger.STEP if self.optimiser.steps % self.steps_per_epoch else Trigger.EPOCH)

    def state(self) -> dict[str, Tensor]:
        """All that the steps to come depend on. Batches, crops and random draws follow from the step."""
        model = self.method.model.changing_state()
        if not torch.stack([tensor.isfinite().all() for tensor in model.values()]).all():
            raise self._diverged("model")
        state_names = {name: getattr(self.method, name, None) for name in self.method.state_names}
        parts = {"model": model, "optimiser": self.optimiser.state(), "before": self.before}
        return flattened(parts | {"method": state_names})

    def _restore(self, state: Mapping[str, Tensor]) -> None:
        parts = nested(state, self.method.device)
        self.method.model.load_state_dict(parts["model"], strict=False)
        self.optimiser.restore(parts["optimiser"])
        self.before = parts["before"]
        for name, value in parts.get("method", {}).items():
            setattr(self.method, name, value)

    def start(self) -> None:
        """One pass gives both the outputs from before and the first refresh."""
        self.before = self._observe()
        self._refresh(0, lambda: self.before)

    def epoch(self, epoch: int) -> Iterator[None]:
        """Refresh at once, unless the epoch is under way, and return its remaining steps."""
        done = self.optimiser.steps % self.steps_per_epoch
        if epoch > 0 and done == 0:
            self._refresh(epoch, self._observe)
        return self._steps(epoch, done)

    def _steps(self, epoch: int, done: int) -> Iterator[None]:
        started, batches = time.perf_counter(), self.runner.batches(self._batches(epoch), epoch, done)
        meter = Meter(self.method.device)
        for number, batch in enumerate(meter.timing(batches), done + 1):
            meter.add(self.step(batch), len(batch.indices))
            if number % _STEPS_BETWEEN_LOGS == 0 or number == self.steps_per_epoch:
                figures = self._log_steps(epoch, meter)
            yield
        left = (time.perf_counter() - started) / (number - done) * (self.total_steps - self.optimiser.steps)
        self.reporter.say(
            f"  epoch {epoch + 1}/{self.method.epochs}: loss {figures['loss']:.3f}, "
            f"{figures['images_per_second']:,.0f} images/s, {figures['data_wait']:.0%} waiting for data, "
            f"{timedelta(seconds=round(left))} left"
        )

    def step(self, batch: Batch) -> dict[str, Tensor]:
        losses = self.method.losses(self.runner.step(batch, self.optimiser.steps, self.total_steps))
        self.optimiser.step(losses["loss"])
        return losses

    def _batches(self, epoch: int) -> list[Tensor]:
        settings = self.method.settings
        return training_batches(self.method.train_indices, settings.batch_size, settings.seed, epoch)

    def _observe(self) -> Outputs:
        outputs = self.runner.observe(self.method.eval_indices, self.reporter)
        if not all(part.isfinite().all() for part in outputs.present().values()):
            raise self._diverged("model's output")
        return outputs

    def _refresh(self, epoch: int, observe: Callable[[], Outputs]) -> None:
        figures: dict[str, Any] = self.method.refresh(epoch, observe)
        if self.assess and (banks := getattr(self.method, "banks", None)):
            figures = self.assess(self.before, banks) | figures
        if figures:
            self.log({"event": "refresh", "epoch": epoch, "step": self.optimiser.steps, **figures})

    def _log_steps(self, epoch: int, meter: Meter) -> dict[str, float]:
        figures = meter.read()
        if not math.isfinite(figures["loss"]):
            raise self._diverged("loss")
        position = {"event": "step", "epoch": epoch, "step": self.optimiser.steps}
        self.log({**position, "lr": self.optimiser.rate, **figures})
        return figures

    def _diverged(self, what: str) -> TrainingError:
        return TrainingError(
            f"The {what} is not finite at step {self.optimiser.steps}, so no model was saved, and the last "
            "good checkpoint stays. Try a lower --lr or --precision fp32, with --overwrite."
        )
