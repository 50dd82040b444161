"""Runs a stage's phases through the loop, with checkpoints, from the start or from where they stopped."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from audoformer.core.outputs import Outputs
from audoformer.methods.shared.base import Method
from audoformer.processes import is_writer
from audoformer.reporting import Reporter
from audoformer.runs.checkpoint_file import read_state
from audoformer.runs.folder import RunFolder
from audoformer.runtime.distributed import World
from audoformer.training.checkpoints import CheckpointSchedule, Trigger
from audoformer.training.feeds import PixelFeed
from audoformer.training.loop import Assess, Loop
from audoformer.training.prepare import prepare_training


class Phases:
    """A stage is its method alone, or first the distillation of an ADM."""

    def __init__(
        self,
        folder: RunFolder,
        inputs: Mapping[str, Any],
        resumed: Mapping[str, Any] | None,
        started: float,
        reporter: Reporter,
    ) -> None:
        self._folder = folder
        self._inputs = inputs
        self._resumed = resumed
        self._started = started - (resumed["seconds"] if resumed else 0)
        self._reporter = reporter
        self._schedule = CheckpointSchedule()
        self.backends: dict[str, Any] = {}

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def run(
        self, methods: Sequence[Method], feed: PixelFeed, world: World, assess: Assess | None
    ) -> tuple[Outputs, Outputs]:
        """The last method's outputs from before and from after."""
        first = self._resumed["phase"] if self._resumed else 0
        state = read_state(self._folder.checkpoint) if self._resumed else None
        world.least(0)  # every process has read the checkpoint before the next replaces it
        for phase, method in list(enumerate(methods))[first:]:
            last = method is methods[-1]
            if len(methods) > 1:
                self._reporter.say("Adapting:" if last else "Distilling an ADM, since the model has none:")
            log = self._folder.log if last else self._log_distillation
            loop, self.backends = prepare_training(method, feed, world, self._reporter, log)
            loop.assess = assess if is_writer() else None
            after = loop.run(partial(self._save, phase), state if phase == first else None)
        return loop.before, after

    def _log_distillation(self, line: dict[str, Any]) -> None:
        self._folder.log(line | {"event": "distil"})

    def _save(self, phase: int, loop: Loop, trigger: Trigger) -> None:
        if is_writer() and self._schedule.is_due(trigger):
            facts = {
                "inputs": self._inputs,
                "phase": phase,
                "step": loop.optimiser.steps,
                "seconds": self.seconds,
            }
            with self._schedule.saving():
                self._folder.save_checkpoint(loop.state(), facts)
