"""What `source` and `adapt` share: settings, a folder and processes, and how a job begins and ends."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from audoformer.data.checking import ReadOptions
from audoformer.data.image_set import ImageSet
from audoformer.data.preprocessing import Preprocessing
from audoformer.errors import InputError
from audoformer.jobs.arguments import Location, Model
from audoformer.jobs.machine import check_machine, running
from audoformer.models.fingerprint import Fingerprint
from audoformer.models.network import AudoFormer
from audoformer.reporting import Reporter
from audoformer.runs import migrations
from audoformer.runs.checkpoint_file import read_state
from audoformer.runs.folder import RunFolder
from audoformer.runs.inputs import input_files, require_apart
from audoformer.runs.results import Summary
from audoformer.runs.scores import score
from audoformer.runtime.hardware import choose_precision
from audoformer.runtime.launch import is_writer
from audoformer.runtime.processes import Processes
from audoformer.settings import Settings, deciding, names_for, resolve
from audoformer.settings.effects import NoEffect, check_effects
from audoformer.training.checkpoints import Checkpoints
from audoformer.training.feeds import PixelFeed
from audoformer.training.placing import open_feed

Kind = Literal["source", "adapt"]


def open_run_folder(
    kind: Kind,
    out: Location,
    overwrite: bool,
    resume: bool,
    chosen: Mapping[str, Any],
    *input_paths: object,
    model: Model | None = None,
) -> RunFolder:
    """Refuses an `out` that would replace a run or an input, such as the data or the config file."""
    require_apart(Path(out).expanduser(), model, chosen.get("backbone"), chosen.get("guide"))
    return RunFolder(out, overwrite, resume, input_files(chosen, *input_paths, model=model), kind)


class Job:
    """One run of `source` or `adapt`. Nothing is written before `working` is entered.

    A job is made from the user's settings. Opening its model and its evidence then completes `settings`, and
    each input that is read adds its digest to `inputs`.
    """

    fingerprint: Fingerprint
    """The fingerprint of the model that the job starts from."""

    def __init__(self, kind: Kind, chosen: Mapping[str, Any], folder: RunFolder, quiet: bool) -> None:
        """`chosen` are the settings that the user gave."""
        self.kind = kind
        self.folder = folder
        self.chosen = dict(chosen)
        self.asked = migrations.former_defaults(folder.stored_inputs, kind) | self.chosen
        """What the user chose, over the defaults that resumed work began with."""
        self.settings = resolve(self.asked)
        if self.settings.batch_size < 2:
            raise InputError("Training needs a --batch-size of at least 2.")
        self.reporter = Reporter(quiet)
        self.processes = Processes.join(check_machine(self.settings, self.reporter))
        self.device = self.processes.device
        self.backends: dict[str, Any] = {"mmd": None, "knn": None, "compile": False}
        self.inputs: dict[str, Any] = {"began_as": migrations.first_version(folder.stored_inputs)}
        """All that the result depends on, which --resume compares."""
        self.resumed: dict[str, Any] | None = None
        """The metadata of the checkpoint that the job goes on from."""
        self.started = time.perf_counter()
        self.has_written = False

    def take_model(self, model: AudoFormer, settings: Settings, fingerprint: Fingerprint) -> None:
        """From here on, the job has the `settings` that its model has completed, such as the image size."""
        self.settings = settings
        for warning in model.warnings:
            self.reporter.warn(warning)
        model.backbone.require_blocks(settings.train_blocks)
        model.backbone.train_last(settings.train_blocks)
        self.backends["precision"] = self._precision_for(model)
        self.inputs = deciding(settings, self.kind) | self.inputs
        if self.kind == "adapt":
            self.inputs["choice_of_epochs"] = "automatic" if settings.is_automatic else "given"
        self.fingerprint = fingerprint
        self.inputs["model"] = self.fingerprint.to_json()
        self._began_with_model = partial(migrations.began_with, model=model, fingerprint=fingerprint)
        # A --resume with other settings or another model is refused before any image is read.
        self.folder.earlier_work(self.inputs, self._began_with_model)

    def read_options(self, preprocessing: Callable[[], Preprocessing]) -> ReadOptions:
        """`preprocessing` is called only for a dataset of tensors, which may have been through it."""
        item_digest = migrations.item_digest(self.inputs["began_as"])
        return ReadOptions(preprocessing, item_digest, self.settings.label_column, self.processes)

    def open_feed(
        self, model: AudoFormer, images: ImageSet, epochs: int, needs_pixels: bool, runs_adm: bool
    ) -> PixelFeed:
        """The trainer's supply of inputs. It decodes images and caches views as far as the memory allows."""
        feed = open_feed(
            model, images, self.settings, self.processes, self.reporter, epochs, needs_pixels, runs_adm
        )
        self.backends["loader"] = feed.loader.name
        return feed

    def warn_of_unused(self, rules: Iterable[NoEffect], among: Iterable[str] | None = None) -> None:
        """Warn of the chosen settings that the `rules` name, or only of those `among` some names."""
        names = self.chosen.keys() if among is None else set(among)
        values = {name: value for name, value in self.chosen.items() if name in names}
        for warning in check_effects(values, rules):
            self.reporter.warn(warning)

    def finished_already(self) -> Summary | None:
        """With --resume, the summary of this very job if it has finished. The caller holds the lock."""
        earlier = self.folder.earlier_work(self.inputs, self._began_with_model)
        self.processes.barrier()  # every process has looked before the first one writes
        if isinstance(earlier, Summary):
            self.reporter.say(f"{self.folder.path} is finished already.")
            return earlier
        self.resumed = earlier
        return None

    @contextmanager
    def working(self, model: AudoFormer, images: ImageSet) -> Iterator[None]:
        """Says what the job does and opens its log. On leaving, the log and checkpoints are on the disk."""
        doing = "Training on" if self.kind == "source" else "Adapting to"
        since = f", from step {self.resumed['step']:,}" if self.resumed else ""
        self.reporter.say(
            f"{doing} {len(images):,} images, {len(images.classes):,} classes, on {self.device}{since}"
        )
        self.reporter.say(f"Images are {model.preprocessing.in_words()}")
        self.folder.start(self.resumed, self.settings.tensorboard, self.reporter)
        if self.resumed:
            self.started -= self.resumed["seconds"]
        with self.reporter.showing_bars(), running(self.settings), self.folder.background:
            yield

    def checkpoints(self, phase: int = 0) -> Checkpoints:
        """The checkpoints of the job's first training or, with a `phase` of 1, of its second."""
        state = None
        if self.resumed and self.resumed["phase"] == phase:
            state = read_state(self.folder.checkpoint)
        self.processes.barrier()  # every process has read the checkpoint before the next replaces it
        return Checkpoints(
            self.folder, lambda: {"inputs": self.inputs, "seconds": self.seconds}, phase, state
        )

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started

    @property
    def stored_settings(self) -> dict[str, Any]:
        """The settings for the model's `config.json`."""
        stored = {name: getattr(self.settings, name) for name in names_for(self.kind)}
        return stored | dict(self.settings.own) if self.kind == "adapt" else stored

    def finish(
        self,
        files: Mapping[str, bytes],
        images: ImageSet,
        before: Tensor,
        after: Tensor,
        labels: Tensor,
        changed_predictions: int,
        health: dict[str, Any] | None = None,
        **findings: Any,
    ) -> Summary:
        """Write the `files` and the summary in one step.

        `before` and `after` are the predicted classes that the true `labels` score. `health` and the other
        `findings` are the fields of the summary that only an adaptation has.
        """
        accuracies = {}
        for moment, predicted in (("before", before), ("after", after)):
            scores = score(predicted, labels, images.classes)
            for name in ("accuracy", "mean_class_accuracy", "class_accuracy"):
                accuracies[f"{name}_{moment}"] = getattr(scores, name) if scores else None
        # A source run can be shared where its images cannot, so it must not even name them.
        warnings = self.reporter.warnings_without_names if self.kind == "source" else self.reporter.warnings
        summary = Summary(
            stage=self.kind,
            images=len(images),
            scored_images=int((labels >= 0).sum()),
            changed_predictions=changed_predictions,
            seconds=round(self.seconds, 2),
            resumed_from_step=self.resumed["step"] if self.resumed else 0,
            device=str(self.device),
            processes=self.processes.size,
            backends=self.backends,
            warnings=list(warnings),
            inputs=self.inputs,
            health=health,
            **accuracies,
            **findings,
        )
        if is_writer():
            self.folder.finish(files, summary)
        self.has_written = True
        self.processes.barrier()  # no process goes on to read the folder before it is whole
        return summary

    def _precision_for(self, model: AudoFormer) -> str:
        precision = choose_precision(self.settings.precision, self.device)
        trains = self.kind == "source" or self.settings.epochs > 0
        has_frozen_linear_layer = any(
            weight.ndim == 2 and not (trains and weight.requires_grad)
            for weight in model.backbone.parameters()
        )
        if precision == "int8" and self.settings.guide is None and not has_frozen_linear_layer:
            self.reporter.warn(
                "--precision int8 has no effect: it is for a transformer's frozen blocks, and for guides."
            )
            return "fp32"
        return precision


def require_enough(images: ImageSet) -> None:
    if len(images) < 2:
        raise InputError("Training needs at least two images.")
