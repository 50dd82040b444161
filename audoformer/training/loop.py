"""The one training loop, for the source stage and for every adaptation method."""

import math
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from itertools import chain
from typing import Any

from torch import Tensor

from audoformer.data.sampling import training_batches
from audoformer.errors import TrainingError
from audoformer.methods.base import Method
from audoformer.model.network import Outputs
from audoformer.reporting import Reporter
from audoformer.training.meter import Meter
from audoformer.training.optimiser import Optimiser
from audoformer.training.runner import Batch, Runner

# Reading a loss makes the host wait for the device, so it is done only this often and at an epoch's end.
_STEPS_BETWEEN_LOGS = 50

Log = Callable[[dict[str, Any]], None]


class Loop:
    def __init__(self, method: Method, runner: Runner, reporter: Reporter, log: Log) -> None:
        self.method = method
        self.runner = runner
        self.reporter = reporter
        self.log = log
        self.steps_per_epoch = len(self._batches(0))
        self.total_steps = method.epochs * self.steps_per_epoch
        self.optimiser = Optimiser(method, self.total_steps, runner.precision)

    def run(self) -> tuple[Tensor, Tensor]:
        """Train, and return the watched images' logits from before and from after."""
        before = self.start()
        steps = chain.from_iterable(map(self.epoch, range(self.method.epochs)))
        for _ in self.reporter.track(steps, "Training", self.total_steps):
            pass
        return before, self.method.finish(self._observe).logits

    def start(self) -> Tensor:
        """One pass gives both the logits from before and the first refresh."""
        first = self._observe()
        self._refresh(0, lambda: first)
        return first.logits

    def epoch(self, epoch: int) -> Iterator[None]:
        """Yields after each step."""
        started = time.perf_counter()
        if epoch > 0:
            self._refresh(epoch, self._observe)
        meter = Meter(self.method.device)
        for number, batch in enumerate(meter.timing(self.runner.batches(self._batches(epoch), epoch)), 1):
            meter.add(self.step(batch), len(batch.indices))
            if number % _STEPS_BETWEEN_LOGS == 0 or number == self.steps_per_epoch:
                figures = self._log_steps(epoch, meter)
            yield
        left = (time.perf_counter() - started) * (self.method.epochs - epoch - 1)
        self.reporter.say(
            f"  epoch {epoch + 1}/{self.method.epochs}: loss {figures['loss']:.3f}, "
            f"{figures['images_per_second']:,.0f} images/s, {figures['data_wait']:.0%} waiting for data, "
            f"{timedelta(seconds=round(left))} left"
        )

    def step(self, batch: Batch) -> dict[str, Tensor]:
        losses = self.method.losses(self.runner.step(batch, self.optimiser.steps / self.total_steps))
        self.optimiser.step(losses["loss"])
        return losses

    def _batches(self, epoch: int) -> list[Tensor]:
        settings = self.method.settings
        return training_batches(self.method.trained, settings.batch_size, settings.seed, epoch)

    def _observe(self) -> Outputs:
        outputs = self.runner.observe(self.method.watched, self.reporter)
        if not all(part.isfinite().all() for part in outputs):
            raise self._diverged("model's output")
        return outputs

    def _refresh(self, epoch: int, observe: Callable[[], Outputs]) -> None:
        if figures := self.method.refresh(epoch, observe):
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
            f"The {what} is not finite at step {self.optimiser.steps}, so no model was saved. "
            "Try a lower --lr, or --precision fp32."
        )
