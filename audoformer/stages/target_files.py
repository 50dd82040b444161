"""What an adaptation writes about its images. Rows are in the listed order."""

import io
import re
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from audoformer.core import health
from audoformer.core.outputs import Outputs
from audoformer.core.propagation import effective_classes
from audoformer.data.datasets import DatasetItem
from audoformer.data.given_labels import item_file_name
from audoformer.data.image_set import ImageSet
from audoformer.data.sampling import Stream, generator
from audoformer.model.network import AudoFormer
from audoformer.reporting import Reporter
from audoformer.runs import review
from audoformer.runs.folder import ANALYSIS, CLASSES_DRAFT, PREDICTIONS, REVIEW
from audoformer.runs.predictions import Decision, decide, prediction_rows, write_predictions
from audoformer.runs.storage import tensor_bytes

# A head this large, of which the predictions use so small a share, was made for more than these images.
_LARGE_HEAD = 100
_SMALL_SHARE = 0.25
_REVIEW_PICTURE = 256


class Target:
    def __init__(
        self,
        images: ImageSet,
        model: AudoFormer,
        old: Decision,
        before: Outputs,
        after: Outputs,
        trained_on: Tensor,
    ) -> None:
        """`trained_on` marks the images whose true labels the model has been given."""
        self._images = images
        self._outputs = before, after
        self._decisions = old, decide(model, after)
        self._trained_on = trained_on
        self.predicted = old.labels, self._decisions[1].labels

    def files(self, guide_logits: Tensor | None, combined: Tensor | None, seed: int) -> dict[str, bytes]:
        images, order = self._images, torch.tensor(self._images.listed_order)
        guided = None if guide_logits is None else guide_logits.argmax(dim=1)
        further = {
            name: [[*images.classes, ""][at] for at in labels.cpu()[order].tolist()]
            for name, labels in (("guide_label", guided), ("combined_label", combined))
            if labels is not None
        }
        table = io.StringIO(newline="")
        write_predictions(
            table, prediction_rows(images, images.listed_order, self._decisions[1].rows(order)), further
        )

        changed = ((self.predicted[0] != self.predicted[1]) & ~self._trained_on).nonzero()[:, 0]
        drawn = changed[generator(seed, Stream.REVIEW).permutation(len(changed))]
        position = order.argsort()
        analysis = {
            "labels": images.labels.where(~self._trained_on, -1)[order],
            "trained_on": self._trained_on[order],
            "sampled": position[: health.SAMPLE],
            "review_order": position[drawn],
        }
        for moment, outputs, decision in zip(
            ("before", "after"), self._outputs, self._decisions, strict=True
        ):
            analysis |= {
                f"predicted_{moment}": decision.labels[order],
                f"confidence_{moment}": decision.confidence[order],
                f"features_{moment}": F.normalize(outputs.features[: health.SAMPLE]).half(),
            }
        if (scores := self._decisions[1].unknown_scores) is not None:
            analysis["unknown_scores"] = scores[order]
        return {
            PREDICTIONS: table.getvalue().encode(errors="surrogateescape"),
            ANALYSIS: tensor_bytes(analysis),
            **self._review_files(drawn[: review.FIRST_DRAW].tolist()),
        }

    def _review_files(self, drawn: list[int]) -> dict[str, bytes]:
        """A dataset's items have no files, so those that are to be labelled get one."""
        paths, pictures = [], {}
        for at in drawn:
            source = self._images.sources[at]
            if isinstance(source, DatasetItem):
                kept = next(iter(self._images.decoded.values()), None)
                picture = Image.fromarray(kept.squares[kept.rows[at]].numpy()) if kept else source.picture()
                buffer = io.BytesIO()
                picture.thumbnail((_REVIEW_PICTURE, _REVIEW_PICTURE))
                picture.save(buffer, "PNG")
                pictures[f"review/{item_file_name(source.index)}"] = buffer.getvalue()
            paths.append(review.listed_path(self._images.name(at)))
        return {REVIEW: review.blank_file(paths), **pictures}

    def suggest_classes(self, folder: Path, reporter: Reporter) -> dict[str, bytes]:
        """A draft of a --classes file, where the head has far more classes than the images show."""
        classes, predicted = self._images.classes, self._outputs[0].logits.argmax(dim=1).cpu()
        if len(classes) < _LARGE_HEAD or effective_classes(predicted) > _SMALL_SHARE * len(classes):
            return {}
        counts = predicted.bincount()
        used = counts.argsort(descending=True, stable=True)[: int((counts > 0).sum())].tolist()
        reporter.warn(
            f"The model has {len(classes):,} classes, and gives these images only {len(used):,} "
            "of them. It adapts "
            f"far better when narrowed to those that occur: edit {folder / CLASSES_DRAFT}, and "
            "give it as --classes."
        )
        lines = [
            "# A draft, from the model's own predictions. Remove the classes that are wrong, "
            "and add any missing."
        ]
        for rank, at in enumerate(used):
            name = " ".join(classes[at].split())
            plain = name == classes[at] and not re.search(r"[:=#]|^\d+$|^[\"']", name)
            line = f"{name} # {counts[at]}" if plain else f"{at} # {counts[at]}, {name.replace('#', '')}"
            lines.append(line if counts[at] > 1 or rank < 2 else f"# {line}")
        # An earlier draft may have been edited.
        return {} if (folder / CLASSES_DRAFT).exists() else {CLASSES_DRAFT: "\n".join([*lines, ""]).encode()}
