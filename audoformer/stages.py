"""The two stages, each from opened images to a finished run folder."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from audoformer.analysis.metrics import score
from audoformer.data.image_set import ImageSet, open_images
from audoformer.errors import InputError
from audoformer.methods import adaptation
from audoformer.methods.base import Method
from audoformer.methods.source import SourceTraining
from audoformer.model.network import AudoFormer
from audoformer.reporting import Reporter
from audoformer.settings import Job, Settings, names_for
from audoformer.training.distributed import World, is_writer
from audoformer.training.prepare import check_machine, explaining_failures, prepare_training
from audoformer.training.run_folder import Prediction, RunFolder, Summary


class Stage:
    """Checks what it can when it is made, so that `run` refuses a bad target before it trains a source."""

    def __init__(
        self,
        job: Job,
        settings: Settings,
        folder: RunFolder,
        data: str | Path,
        classes: Sequence[str] | None,
        quiet: bool,
    ) -> None:
        started = time.perf_counter()
        self.job = job
        self.settings = settings
        self.folder = folder
        self._adaptation = adaptation(settings.method)
        self.reporter = Reporter(quiet or not is_writer())
        self.world = World.join(check_machine(settings))
        with self.reporter.showing_bars():
            self.images = open_images(data, classes, settings.skip_bad, self.reporter)
        if len(self.images.paths) < 2 or settings.batch_size < 2:
            raise InputError("Training needs at least two images, and a --batch-size of at least 2.")
        self._seconds_opening = time.perf_counter() - started

    def run(self, model: AudoFormer) -> Summary:
        started = time.perf_counter() - self._seconds_opening
        images, reporter, world = self.images, self.reporter, self.world
        model.backbone.train_last(self.settings.train_blocks)  # a wrong number is refused before any writing
        with reporter.relaying_warnings():
            method = self._method(model)
        doing = "Training on" if self.job == "source" else "Adapting to"
        reporter.say(f"{doing} {len(images.paths):,} images, {len(model.classes)} classes, on {world.device}")
        self.folder.start()
        with reporter.showing_bars(), explaining_failures():
            loop, backends = prepare_training(method, images.paths, world, reporter, self.folder.log)
            before, after = (logits.cpu() for logits in loop.run())

        settings = {name: getattr(self.settings, name) for name in names_for(self.job)}
        self.folder.save_results(model, settings, predictions(images, after) if self.job == "adapt" else None)
        summary = Summary(
            stage=self.job,
            images=len(images.paths),
            **self._accuracies(before, after, images.labels[method.watched]),
            changed_predictions=int((before.argmax(dim=1) != after.argmax(dim=1)).sum()),
            seconds=round(time.perf_counter() - started, 2),
            resumed_from_step=0,
            device=str(world.device),
            processes=world.size,
            backends=backends,
            warnings=list(reporter.warnings),
        )
        self.folder.save_summary(summary)
        return summary

    def _method(self, model: AudoFormer) -> Method:
        if self.job == "source":
            training = self._adaptation.source_stage or SourceTraining
            return training(model, self.settings, self.world.device, self.images.labels)
        return self._adaptation(model, self.settings, self.world.device, len(self.images.paths))

    def _accuracies(self, before: Tensor, after: Tensor, labels: Tensor) -> dict[str, Any]:
        old, new = (score(logits.argmax(dim=1), labels, self.images.classes) for logits in (before, after))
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


def predictions(images: ImageSet, logits: Tensor) -> list[Prediction]:
    """One for every image, in the order that they were listed in."""
    confidences, labels = (values.tolist() for values in logits.softmax(dim=1).max(dim=1))
    return [
        Prediction(str(images.paths[at]), images.classes[labels[at]], confidences[at])
        for at in images.listed_order
    ]
