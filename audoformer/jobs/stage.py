"""What the source stage and adaptation share: from opened images, through the loop, to a finished folder."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from audoformer.data.checking import ReadOptions
from audoformer.data.image_set import ImageSet
from audoformer.errors import InputError
from audoformer.jobs.idle import idle_settings, warn_of_idle
from audoformer.jobs.machine import check_machine, running
from audoformer.models.network import AudoFormer
from audoformer.reporting import Reporter
from audoformer.runs.background import Background
from audoformer.runs.folder import RunFolder
from audoformer.runs.results import Summary
from audoformer.runs.scores import score
from audoformer.runs.storage import model_digest
from audoformer.runtime.hardware import choose_precision
from audoformer.runtime.launch import is_writer
from audoformer.runtime.processes import Processes
from audoformer.settings import Job, Settings, deciding, names_for
from audoformer.training.feeds import PixelFeed
from audoformer.training.loop import Loop
from audoformer.training.phases import Phases
from audoformer.training.placing import open_feed
from audoformer.training.plan import Plan


class Outcome(NamedTuple):
    files: dict[str, bytes]
    before: Tensor
    """The predicted classes, beside the true `labels` that score them."""
    after: Tensor
    labels: Tensor
    health: dict[str, Any] | None = None
    kept: str | None = None
    holdout_agreement: float | None = None


class Stage(ABC):
    """Checks what it can when it is made, so that `run` refuses a bad target before it trains a source."""

    job: ClassVar[Job]
    doing: ClassVar[str]
    images: ImageSet

    def __init__(self, settings: Settings, folder: RunFolder, quiet: bool) -> None:
        if settings.batch_size < 2:
            raise InputError("Training needs a --batch-size of at least 2.")
        self._started = time.perf_counter()
        self.settings = settings
        self.folder = folder
        self.trained = False
        self.backends: dict[str, Any] = {"mmd": None, "knn": None}
        self.reporter = Reporter(quiet)
        self.processes = Processes.join(check_machine(settings, self.reporter))
        self.inputs: dict[str, Any] = {"began_as": folder.beginning.version}
        """What --resume compares."""
        self.reading = ReadOptions(
            item_digest=folder.beginning.digest_of,
            label_column=settings.label_column,
            processes=self.processes,
        )

    def opened(self, images: ImageSet) -> None:
        if len(images) < 2:
            raise InputError("Training needs at least two images.")
        self.images = images
        self._seconds_opening = time.perf_counter() - self._started

    def prepare(self, model: AudoFormer, settings: Settings) -> None:
        """The last checks; nothing has been written yet."""
        self._take(model, settings)
        self._plan()

    def _take(self, model: AudoFormer, settings: Settings) -> None:
        self.model, self.settings = model, settings
        model.backbone.require_blocks(settings.train_blocks)
        self.inputs = deciding(settings, self.job) | self.inputs | {"model": model_digest(model)}
        for warning in model.warnings:
            self.reporter.warn(warning)
        model.backbone.train_last(settings.train_blocks)
        trains = bool(settings.epochs) or self.job == "source"
        linear = (w for w in model.backbone.parameters() if w.ndim == 2 and not (trains and w.requires_grad))
        precision = choose_precision(settings.precision, self.processes.device)
        if precision == "int8" and settings.guide is None and next(linear, None) is None:
            self.reporter.warn(
                "--precision int8 has no effect: it is for a transformer's frozen blocks, and for guides."
            )
            precision = "fp32"
        self.backends |= {"compile": False, "precision": precision}

    def _plan(self) -> None:
        with self.reporter.relaying_warnings():
            self.plans = self.plan()
        self.idle = idle_settings(self.model, self.settings, self.plans)

    def warn_of_idle(self, chosen: Mapping[str, Any]) -> None:
        """Of those that the user chose. It is no error, since scripts give one set of flags to many runs."""
        warn_of_idle(self.idle, chosen, self.reporter)

    @abstractmethod
    def plan(self) -> list[Plan]:
        """One for each phase of training."""

    @abstractmethod
    def work(self) -> Outcome: ...

    def open_feed(self) -> PixelFeed:
        last = self.plans[-1]
        needs = last.epochs, last.method.needs_pixels, last.adm_use != "never"
        feed = open_feed(self.model, self.images, self.settings, self.processes, self.reporter, *needs)
        if self.settings.cache_dir not in (None, "off") and self.job == "source" and not feed.gives_state:
            self.reporter.warn("--cache-dir stays empty: `source` caches only the views of --train-blocks.")
        self.backends["loader"] = feed.loader.name
        return feed

    def train(self, feed: PixelFeed) -> Loop:
        def facts() -> dict[str, Any]:
            return {"inputs": self.inputs, "seconds": time.perf_counter() - self._started}

        phases = Phases(self.folder, facts, self._resumed, self.reporter, self._background)
        return phases.run(self.plans, feed, self.processes, self.backends)

    @property
    def stored_settings(self) -> dict[str, Any]:
        own = dict(self.settings.own) if self.job == "adapt" else {}
        return {name: getattr(self.settings, name) for name in names_for(self.job)} | own

    def run(self) -> Summary:
        """The caller holds the folder's lock."""
        self._started = time.perf_counter() - self._seconds_opening
        images, reporter, processes = self.images, self.reporter, self.processes
        earlier = self.folder.earlier_work(self._compared_inputs())
        processes.barrier()  # every process has looked before the first one writes
        if isinstance(earlier, Summary):
            reporter.say(f"{self.folder.path} is finished already.")
            return earlier
        since = f", from step {earlier['step']:,}" if earlier else ""
        reporter.say(
            f"{self.doing} {len(images):,} images, {len(images.classes):,} classes, "
            f"on {processes.device}{since}"
        )
        reporter.say(f"Images are {self.model.preprocessing.in_words()}")
        self.folder.start(earlier, self.settings.tensorboard, reporter)
        self._resumed = earlier
        self._started -= earlier["seconds"] if earlier else 0
        with reporter.showing_bars(), running(self.settings), Background() as self._background:
            outcome = self.work()
        self.trained = True
        summary = Summary(
            stage=self.job,
            images=len(images),
            scored_images=int((outcome.labels >= 0).sum()),
            **self._accuracies(outcome),
            changed_predictions=int((outcome.before != outcome.after).sum()),
            health=outcome.health,
            seconds=round(time.perf_counter() - self._started, 2),
            resumed_from_step=earlier["step"] if earlier else 0,
            device=str(processes.device),
            processes=processes.size,
            backends=self.backends,
            warnings=list(reporter.warnings),
            inputs=self.inputs,
            kept=outcome.kept,
            holdout_agreement=outcome.holdout_agreement,
        )
        if is_writer():
            self.folder.finish(outcome.files, summary)
        processes.barrier()  # no process goes on to read the folder before it is whole
        return summary

    def _compared_inputs(self) -> Mapping[str, Any]:
        comparable = self.folder.beginning.can_compare(self.model, adm_was_added=len(self.plans) > 1)
        return {name: value for name, value in self.inputs.items() if comparable or name != "model"}

    def _accuracies(self, outcome: Outcome) -> dict[str, Any]:
        old, new = (
            score(part, outcome.labels, self.images.classes) for part in (outcome.before, outcome.after)
        )
        return {
            f"{name}_{moment}": getattr(scores, name) if scores else None
            for name in ("accuracy", "mean_class_accuracy", "class_accuracy")
            for moment, scores in (("before", old), ("after", new))
        }
