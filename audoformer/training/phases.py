"""Runs a stage's phases through the loop, with checkpoints, from the start or from where they stopped."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from audoformer.reporting import Reporter
from audoformer.runs.background import Background
from audoformer.runs.checkpoint_file import read_state
from audoformer.runs.folder import RunFolder
from audoformer.runtime.launch import is_writer
from audoformer.runtime.processes import Processes
from audoformer.training.checkpoints import CheckpointSchedule, Trigger
from audoformer.training.feeds import PixelFeed
from audoformer.training.loop import Loop
from audoformer.training.plan import Plan
from audoformer.training.prepare import prepare_training


class Phases:
    """A stage trains by its method alone, or first distils an ADM."""

    def __init__(
        self,
        folder: RunFolder,
        facts: Callable[[], Mapping[str, Any]],
        resumed: Mapping[str, Any] | None,
        reporter: Reporter,
        background: Background,
    ) -> None:
        """`facts` go into each checkpoint, and `resumed` are those of the one to go on from."""
        self._folder = folder
        self._facts = facts
        self._resumed = resumed
        self._reporter = reporter
        self._background = background
        self._schedule = CheckpointSchedule(background.is_idle)

    def run(
        self, plans: Sequence[Plan], feed: PixelFeed, processes: Processes, backends: dict[str, Any]
    ) -> Loop:
        """Returns the last phase's loop, finished."""
        first = self._resumed["phase"] if self._resumed else 0
        state = read_state(self._folder.checkpoint) if self._resumed else None
        processes.barrier()  # every process has read the checkpoint before the next replaces it
        for phase, plan in list(enumerate(plans))[first:]:
            last = plan is plans[-1]
            if len(plans) > 1:
                self._reporter.say("Adapting:" if last else "Distilling an ADM, since the model has none:")
            log = partial(self._log, {} if last else {"event": "distil"})
            loop = prepare_training(plan, feed, processes, self._reporter, log, backends)
            loop.run(partial(self._save, phase), state if phase == first else None)
        return loop

    def _log(self, renamed: dict[str, Any], line: dict[str, Any]) -> None:
        self._background.start(partial(self._folder.log, line | renamed))

    def _save(self, phase: int, loop: Loop, trigger: Trigger) -> None:
        """Training waits only for the copy to the host."""
        if not (is_writer() and self._schedule.is_due(trigger)):
            return
        facts, saved = {**self._facts(), "phase": phase, "step": loop.optimiser.steps}, self._schedule.begin()
        state = {name: tensor.detach().to("cpu", copy=True) for name, tensor in loop.state().items()}
        self._background.start(partial(self._folder.save_checkpoint, state, facts))
        self._background.start(saved)
