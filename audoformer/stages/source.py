"""The source stage: train a model on labelled images."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from audoformer.core.outputs import Outputs
from audoformer.data.image_set import open_images
from audoformer.data.preprocessing import Preprocessing
from audoformer.encoders.rebuilding import record
from audoformer.methods import adaptation
from audoformer.methods.shared.base import Method
from audoformer.methods.source import SourceTraining
from audoformer.runs.folder import RunFolder
from audoformer.runs.storage import model_files
from audoformer.settings import Settings
from audoformer.stages.stage import Outcome, Stage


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
        self._training: Callable[..., Method] = adaptation(settings.method).source_stage or SourceTraining
        with self.reporter.showing_bars():
            reading = replace(self.reading, model=preprocessing)
            self.opened(open_images(data, None, settings.skip_bad, self.reporter, reading=reading))
        self.inputs["images_or_labels"] = self.images.digest(self.images.labels)

    def methods(self) -> list[Method]:
        record(self.model.backbone)
        return [self._training(self.model, self.settings, self.world.device, self.images.labels)]

    def outcome(self, method: Method, before: Outputs, after: Outputs) -> Outcome:
        if not len(method.eval_indices):
            self.reporter.warn("No source image was held out, so the last epoch is kept, unscored.")
        old, new = (outputs.logits.argmax(dim=1).cpu() for outputs in (before, after))
        files = model_files(self.model, self.stored_settings)
        return Outcome(files, old, new, self.images.labels[method.eval_indices])
