"""A model's predictions for images, in one streaming pass."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from audoformer.core.unknown import Detector
from audoformer.data.checking import Reading
from audoformer.data.image_set import ImageSet, Labels, open_images
from audoformer.jobs.guidance import guide_of_run
from audoformer.jobs.machine import check_machine, running
from audoformer.models.embedding.encoding import Reduction
from audoformer.models.network import AudoFormer
from audoformer.reporting import Reporter
from audoformer.runs.lineage import Lineage
from audoformer.runs.opening import open_model
from audoformer.runs.predictions import Prediction, decision_of, prediction_rows
from audoformer.runtime.launch import IN_EVERY_PROCESS
from audoformer.runtime.processes import Processes
from audoformer.settings import Settings, names_for, resolve


class Classifying:
    def __init__(self, model: Any, chosen: Mapping[str, Any], reporter: Reporter) -> None:
        self._reporter, self.settings = reporter, resolve(chosen)
        self.device = device = check_machine(self.settings, reporter)
        # A script may well classify in one of its processes alone.
        self._processes = Processes.join(device) if IN_EVERY_PROCESS.get() else Processes(device)
        self._given_as = model
        if _is_ready(model, chosen, self.settings, device):
            self.model: AudoFormer = model
        else:
            self.model, self.settings = open_model(model, chosen)
            for warning in self.model.warnings:
                reporter.warn(warning)

    def rows(
        self, data: Any, labels: Labels, reduce: Callable[..., Tensor], *guides: AudoFormer
    ) -> tuple[ImageSet, Tensor]:
        """The images, and for each the row that `reduce` makes of the model's and the guides' embeddings."""
        model, settings, reporter = self.model, self.settings, self._reporter
        reduction = Reduction([model, *guides], reduce, settings, self.device, reporter)
        reading = Reading(
            lambda: model.preprocessing, label_column=settings.label_column, processes=self._processes
        )
        with reporter.showing_bars(), running(settings):
            images = open_images(
                data, model.classes, settings.skip_bad, reporter, labels, reading, use=reduction
            )
        return images, reduction.rows[images.positions]

    def predictions(
        self, data: Any, labels: Labels, top_k: int | None = None
    ) -> tuple[ImageSet, Iterator[Prediction]]:
        """In the listed order."""
        model, count = self.model, min(top_k or 1, len(self.model.classes))
        guide = (
            guide_of_run(Lineage(model, self._given_as), model.classes, self.device)
            if self.settings.with_guide
            else None
        )
        detector = Detector._make(part.to(self.device) for part in model.detector) if model.detector else None

        def reduce(embeddings: Tensor, *guides: Tensor) -> Tensor:
            logits = model.classify(embeddings)[1]
            scores = detector.scores(embeddings, logits)[:, None] if detector else logits[:, :1]
            probs = (guide.combine(logits, *guides) if guide else logits).softmax(dim=1)
            # Of classes that tie, both take the first, and `topk` would take any.
            shares, classes = (
                probs.max(1, keepdim=True) if count == 1 else probs.sort(dim=1, descending=True, stable=True)
            )
            return torch.cat([classes[:, :count].float(), shares[:, :count], scores], dim=1)

        images, rows = self.rows(data, labels, reduce, *([guide.network] if guide else []))
        classes, shares, scores = rows[images.listed_order].split(count, dim=1)
        decision = decision_of(model, classes[:, 0].long(), shares[:, 0], scores[:, 0])
        return images, prediction_rows(
            images, images.listed_order, decision, (classes.long(), shares) if top_k else None
        )


def _is_ready(model: Any, chosen: Mapping[str, Any], settings: Settings, device: torch.device) -> bool:
    """Whether it is a module from `load` that can be used as it stands, with no copy."""
    return (
        isinstance(model, AudoFormer)
        and not chosen.keys() & set(names_for("open"))
        and model.backbone.reference == settings.reference
        and not any(part.training for part in model.modules())
        and all((weight.device, weight.dtype) == (device, torch.float32) for weight in model.parameters())
    )
