"""The source stage: train a model on labelled images."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from audoformer.core import memory
from audoformer.core.drift import ClassStatistics
from audoformer.core.outputs import Outputs
from audoformer.data.image_set import open_images
from audoformer.data.preprocessing import Preprocessing
from audoformer.jobs.stage import Outcome, Stage
from audoformer.models.libraries.rebuilding import record
from audoformer.runs.folder import RunFolder
from audoformer.runs.lineage import source_file
from audoformer.runs.storage import model_files
from audoformer.settings import Settings
from audoformer.training.methods.gsfda import Gsfda, MaskedSourceTraining
from audoformer.training.methods.source import Observe, SourceTraining
from audoformer.training.plan import LONGEST_MOVE, Plan


class SourceStage(Stage):
    job = "source"
    doing = "Training on"

    def __init__(
        self,
        settings: Settings,
        folder: RunFolder,
        data: Any,
        preprocessing: Callable[[], Preprocessing],
        quiet: bool,
    ) -> None:
        super().__init__(settings, folder, quiet)
        with self.reporter.showing_bars():
            reading = replace(self.reading, preprocessing=preprocessing)
            self.opened(open_images(data, None, settings.skip_bad, self.reporter, options=reading))
        self.inputs["images_or_labels"] = self.images.digest(self.images.labels)

    def plan(self) -> list[Plan]:
        model, settings = self.model, self.settings
        record(model.backbone)
        training = MaskedSourceTraining if settings.method == Gsfda.name else SourceTraining
        method = self._method = training(model, settings, self.images.labels)
        probes = settings.lr is None and settings.source_refit

        def validate(epoch: int, observe: Observe) -> dict[str, float]:
            return method.validate(observe) if epoch else method.probe(observe) if probes else {}

        images = method.trained_on, method.held_out
        plan = Plan(method, model, settings, settings.source_epochs, *images, validate=validate)
        return [
            replace(
                plan,
                adm_use="never" if model.adm is None else "always",
                first_move=None if settings.lr else LONGEST_MOVE / 2,
            )
        ]

    def work(self) -> Outcome:
        loop, method = self.train(self.open_feed()), self._method
        after = method.finish(loop.observe)
        if not len(method.held_out):
            self.reporter.warn("No source image was held out, so the last epoch is kept, unscored.")
        old, new = (outputs.logits.argmax(dim=1).cpu() for outputs in (loop.before, after))
        files = model_files(self.model, self.stored_settings)
        files |= source_file(self._class_statistics(after, loop.observe))
        return Outcome(files, old, new, self.images.labels[method.held_out])

    def _class_statistics(self, held_out: Outputs, observe: Observe) -> ClassStatistics:
        """For `monitor`. Held-out images come first, since training draws the others towards their class."""
        method, classes = self._method, len(self.images.classes)
        further = method.trained_on[: max(memory.capacity(classes) - len(method.held_out), 0)]
        rows = torch.cat([held_out.embeddings, observe(further).embeddings]).cpu()
        return ClassStatistics.of(rows, self.images.labels[torch.cat([method.held_out, further])], classes)
