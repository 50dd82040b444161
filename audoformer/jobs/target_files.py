"""The files in which an adaptation describes its images. Their rows are in the order that the user listed."""

import io
import os
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from audoformer.core import health
from audoformer.core.adapter import Adapter, fit_of
from audoformer.core.outputs import Outputs
from audoformer.data.datasets import DatasetItem, item_picture
from audoformer.data.image_set import ImageSet
from audoformer.data.sampling import Stream, generator
from audoformer.runs import review
from audoformer.runs.names import ANALYSIS, PREDICTIONS, REVIEW
from audoformer.runs.predictions import Decision, prediction_rows, write_predictions
from audoformer.runs.storage import tensor_bytes

_DIGEST_BYTES = 8  # enough to notice a file that was replaced
_WITH_LIKELY_CLASSES = 1000  # of the drawn images


class Comparison(NamedTuple):
    """What the original and the adapted model make of each image."""

    before: Tensor
    """The original's classes. An image that was not compared has the adapted model's class here."""
    after: Decision
    compared: int
    """How many of the first images the original has classified."""
    trained_on: Tensor
    """The images whose true labels the model has been given, and which are not asked for again."""


def predictions_file(
    images: ImageSet, decision: Decision, guide_labels: Tensor | None, combined_labels: Tensor | None
) -> dict[str, bytes]:
    """`predictions.csv`. Each of the two further sets of labels gets a column, if there is one."""
    order = torch.tensor(images.listed_order)
    names = [*images.classes, ""]  # -1 is none of the classes
    further = {}
    for heading, labels in (("guide_label", guide_labels), ("combined_label", combined_labels)):
        if labels is not None:
            further[heading] = [names[label] for label in labels.cpu()[order].tolist()]
    table = io.StringIO(newline="")
    write_predictions(table, prediction_rows(images, images.listed_order, decision.rows(order)), further)
    return {PREDICTIONS: table.getvalue().encode(errors="surrogateescape")}


def review_files(
    images: ImageSet, adapter: Adapter, outputs: Outputs, comparison: Comparison, seed: int
) -> dict[str, bytes]:
    """`review.csv` with its pictures, and `analysis.safetensors`, which `report`, `review` and `check` read.

    `outputs` are those of the adapted model.
    """
    before, after, compared, trained_on = comparison
    changed = ((before != after.labels) & ~trained_on).nonzero()[:, 0]
    drawn = changed[generator(seed, Stream.REVIEW).permutation(len(changed))]
    suggested = torch.as_tensor(adapter.suggest(review.SUGGESTED)).cpu()
    suggested = suggested[~trained_on[suggested]]
    offered = torch.cat([drawn[:_WITH_LIKELY_CLASSES], suggested])

    order = torch.tensor(images.listed_order)
    listed_row = order.argsort()
    digests = _as_tensor(b"".join(images.digests)).view(len(images), -1)
    analysis = {
        "names": _as_tensor(b"\0".join(os.fsencode(images.name(index)) for index in images.listed_order)),
        "labels": images.labels.where(~trained_on, -1)[order],
        "digests": digests[order, :_DIGEST_BYTES],
        "trained_on": trained_on[order],
        "compared": order < compared,
        "predicted_before": before[order],
        "predicted_after": after.labels[order],
        "confidence_after": after.confidence[order],
        "sampled": listed_row[: health.SAMPLE],
        "features_after": F.normalize(outputs.features[: health.SAMPLE]).half(),
        "review_order": listed_row[drawn],
        "suggested": listed_row[suggested],
        "likely_rows": listed_row[offered],
        "likely_classes": _likely_classes(offered, fit_of(adapter).probs, outputs),
        # The settings name files as they were typed, and `review` repeats them from anywhere.
        "working_folder": _as_tensor(bytes(Path.cwd())),
    }
    if after.unknown_scores is not None:
        analysis["unknown_scores"] = after.unknown_scores[order]

    first_draw = drawn[: review.FIRST_DRAW].tolist()
    images_digest = images.digest()
    paths = {
        index: review.listed_path(images.name(index), images_digest)
        for index in first_draw + suggested.tolist()
    }
    files = {
        ANALYSIS: tensor_bytes(analysis),
        REVIEW: review.blank_file([paths[index] for index in first_draw]),
    }
    for index, path in paths.items():
        source = images.sources[index]
        if isinstance(source, DatasetItem):  # it has no file of its own to show
            files[path] = item_picture(_picture_of(images, index, source), images.digests[index])
    return files


def _likely_classes(rows: Tensor, probs: Tensor, outputs: Outputs) -> Tensor:
    """The classes to offer for these images, by the labelling's `probs` and the adapted model together."""
    rows = rows.to(probs.device)
    votes = (probs[rows] + outputs.logits[rows].softmax(dim=1)).cpu()
    return votes.topk(min(review.CHOICES, votes.shape[1])).indices


def _picture_of(images: ImageSet, index: int, item: DatasetItem) -> Image.Image:
    """The pixels that the model saw, if they were kept: a dataset may give others each time."""
    kept = images.pixels and images.pixels.kept
    indices = torch.tensor([index])
    if kept and kept.has(indices):
        return Image.fromarray(kept.get(indices)[0].cpu().numpy())
    return item.picture()


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
