"""The two stages, each from opened images to a finished run folder."""

import io
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from audoformer.core import health
from audoformer.core.outputs import Outputs
from audoformer.data.class_files import read_shares
from audoformer.data.datasets import SpooledDataset
from audoformer.data.image_set import ImageSet, open_images
from audoformer.errors import InputError
from audoformer.methods import adaptation
from audoformer.methods.distillation import Distillation
from audoformer.methods.shared.base import Adaptation, Method
from audoformer.methods.source import SourceTraining
from audoformer.model.network import AudoFormer
from audoformer.processes import is_writer
from audoformer.reporting import Reporter
from audoformer.runs.folder import ANALYSIS, PREDICTIONS, RunFolder
from audoformer.runs.results import Prediction, Summary, write_predictions
from audoformer.runs.scores import score
from audoformer.runs.storage import model_digest, model_files
from audoformer.runtime.distributed import World
from audoformer.settings import Job, Settings, deciding, names_for
from audoformer.training.phases import Phases
from audoformer.training.prepare import check_machine, explaining_failures, open_feed


class Stage:
    """Checks what it can when it is made, so that `run` refuses a bad target before it trains a source."""

    def __init__(
        self,
        job: Job,
        settings: Settings,
        folder: RunFolder,
        data: str | Path | SpooledDataset,
        classes: Sequence[str] | None,
        quiet: bool,
    ) -> None:
        started = time.perf_counter()
        self.job = job
        self.settings = settings
        self.folder = folder
        self.trained = False
        self._adaptation = adaptation(settings.method)
        self.world = World.join(check_machine(settings))
        self.reporter = Reporter(quiet)
        self._inputs = deciding(settings, job)
        if classes is not None and settings.class_shares not in ("auto", "equal"):
            self._inputs["stated_shares"] = read_shares(settings.class_shares, classes).tolist()
        with self.reporter.showing_bars():
            self.images = open_images(data, classes, settings.skip_bad, self.reporter)
        if len(self.images.paths) < 2 or settings.batch_size < 2:
            raise InputError("Training needs at least two images, and a --batch-size of at least 2.")
        self._seconds_opening = time.perf_counter() - started

    def prepare(self, model: AudoFormer) -> None:
        """The last checks. Nothing has been written yet."""
        model.backbone.require_blocks(self.settings.train_blocks)
        self._inputs |= {"images_or_labels" if self.job == "source" else "images": self.images.digest}
        self._inputs["model"] = model_digest(model)
        self.model = model
        with self.reporter.relaying_warnings():
            self._methods = self._methods_for(model)

    def run(self) -> Summary:
        """The caller holds the folder's lock."""
        started = time.perf_counter() - self._seconds_opening
        model, images, reporter, world = self.model, self.images, self.reporter, self.world
        earlier = self.folder.earlier_work(self._inputs)
        world.least(0)  # every process has looked before the first one writes
        if isinstance(earlier, Summary):
            reporter.say(f"{self.folder.path} is finished already.")
            return earlier
        doing = "Training on" if self.job == "source" else "Adapting to"
        since = f", from step {earlier['step']:,}" if earlier else ""
        reporter.say(
            f"{doing} {len(images.paths):,} images, {len(model.classes):,} classes, on {world.device}{since}"
        )
        self.folder.start(earlier, self.settings.tensorboard)
        phases, method = Phases(self.folder, self._inputs, earlier, started, reporter), self._methods[-1]
        with reporter.showing_bars(), explaining_failures():
            feed = open_feed(method, images.paths, world, reporter)
            before, after = phases.run(
                self._methods, feed, world, health.measure if self.job == "adapt" else None
            )
        self.trained = True

        files = model_files(model, {name: getattr(self.settings, name) for name in names_for(self.job)})
        findings = None
        if isinstance(method, Adaptation):
            files |= self._target_files(before, after)
            findings, warnings, _ = method.conclude(before, after)
            for warning in warnings:
                reporter.warn(warning)
        old, new, labels = (
            before.logits.argmax(dim=1).cpu(),
            after.logits.argmax(dim=1).cpu(),
            images.labels[method.eval_indices],
        )
        summary = Summary(
            stage=self.job,
            images=len(images.paths),
            scored_images=int((labels >= 0).sum()),
            **self._accuracies(old, new, labels),
            changed_predictions=int((old != new).sum()),
            health=findings,
            seconds=round(phases.seconds, 2),
            resumed_from_step=earlier["step"] if earlier else 0,
            device=str(world.device),
            processes=world.size,
            backends=phases.backends,
            warnings=list(reporter.warnings),
            inputs=self._inputs,
        )
        if is_writer():
            self.folder.finish(files, summary)
        world.least(0)  # no process goes on to read the folder before it is whole
        return summary

    def _methods_for(self, model: AudoFormer) -> list[Method]:
        if self.job == "source":
            training = self._adaptation.source_stage or SourceTraining
            return [training(model, self.settings, self.world.device, self.images.labels)]
        arguments = (model, self.settings, self.world.device, len(self.images.paths))
        method = self._adaptation(*arguments)
        if model.adm is not None or not method.needs_adm:
            return [method]
        model.add_adm(self.settings.seed)
        return [Distillation(*arguments), method]

    def _accuracies(self, before: Tensor, after: Tensor, labels: Tensor) -> dict[str, Any]:
        old, new = (score(predicted, labels, self.images.classes) for predicted in (before, after))
        if self.job == "source" and new is None:
            self.reporter.warn("No source image was held out, so the last epoch is kept, unscored.")
        if self.job == "adapt" and old and new and new.accuracy < old.accuracy:
            self.reporter.warn(
                f"Adaptation lowered the accuracy from {old.accuracy:.1f}% to {new.accuracy:.1f}%. "
                "Keep the original model, which is unchanged."
            )
        return {
            f"{name}_{moment}": getattr(scores, name) if scores else None
            for name in ("accuracy", "mean_class_accuracy", "class_accuracy")
            for moment, scores in (("before", old), ("after", new))
        }

    def _target_files(self, before: Outputs, after: Outputs) -> dict[str, bytes]:
        """The predictions, and what else a report shows. Rows are in the listed order."""
        images, table = self.images, io.StringIO(newline="")
        order = torch.tensor(images.listed_order)
        write_predictions(table, predictions(images, images.listed_order, after.logits.cpu()[order]))
        analysis = {"labels": images.labels[order], "sampled": order.argsort()[: health.SAMPLE]}
        for moment, outputs in (("before", before), ("after", after)):
            confidence, predicted = outputs.logits.cpu()[order].softmax(dim=1).max(dim=1)
            features = torch.nn.functional.normalize(outputs.features[: health.SAMPLE]).cpu().half()
            analysis |= {
                f"predicted_{moment}": predicted,
                f"confidence_{moment}": confidence,
                f"features_{moment}": features,
            }
        return {PREDICTIONS: table.getvalue().encode(errors="surrogateescape"), ANALYSIS: save(analysis)}


def predictions(images: ImageSet, indices: Sequence[int], logits: Tensor) -> Iterator[Prediction]:
    confidences, labels = (values.tolist() for values in logits.softmax(dim=1).max(dim=1))
    for at, label, confidence in zip(indices, labels, confidences, strict=True):
        yield Prediction(images.name(at), images.classes[label], confidence)
