"""A model's predictions, and the CSV that holds them."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TextIO

from torch import Tensor

from audoformer.core.outputs import Outputs
from audoformer.data.image_set import ImageSet
from audoformer.models.network import AudoFormer
from audoformer.runs.destination import Destination

PREDICTED = "predict"
"""The kind of command that writes predictions, as the write guard's ledger names it."""


class Prediction(NamedTuple):
    """One image, as a row of `predictions.csv`."""

    path: str
    label: str
    """Empty for an image of no known class."""
    confidence: float


class DetailedPrediction(Prediction):
    """A prediction with further attributes. As a tuple, it still has only the three fields."""

    unknown_score: float
    """From a model that was adapted with `unknown`."""
    top: list[tuple[str, float]]
    """With `top_k`: the likeliest classes and their probabilities, from the first."""


class Decision(NamedTuple):
    """The class that a model gives each of some images."""

    labels: Tensor
    """-1 is none of the classes."""
    confidence: Tensor
    """The likeliest class's probability."""
    unknown_scores: Tensor | None
    """From 0 to 1, how unlike every class an image is. Only a model adapted with `unknown` has them."""

    def rows(self, indices: Tensor) -> "Decision":
        scores = None if self.unknown_scores is None else self.unknown_scores[indices]
        return Decision(self.labels[indices], self.confidence[indices], scores)


def decide(model: AudoFormer, outputs: Outputs) -> Decision:
    """The decision on the images that gave these outputs, as tensors on the CPU."""
    confidence, labels = outputs.logits.cpu().softmax(dim=1).max(dim=1)
    scores = model.detector.scores(outputs.embeddings, outputs.logits).cpu() if model.detector else None
    return decision_of(model, labels, confidence, scores)


def decision_of(model: AudoFormer, likeliest: Tensor, confidence: Tensor, scores: Tensor | None) -> Decision:
    """Each image's likeliest class, or -1 where its unknown score is over the model's threshold."""
    if model.detector is None or scores is None:
        return Decision(likeliest, confidence, None)
    return Decision(likeliest.where(scores <= model.detector.threshold.cpu(), -1), confidence, scores)


def prediction_rows(
    images: ImageSet, indices: Sequence[int], decision: Decision, top: tuple[Tensor, Tensor] | None = None
) -> Iterator[Prediction]:
    """A prediction for each image in `indices`. `top` has their likeliest classes and the probabilities."""
    labels = decision.labels.tolist()
    confidences = decision.confidence.tolist()
    unknown_scores = [] if decision.unknown_scores is None else decision.unknown_scores.tolist()
    top_classes = top[0].tolist() if top else []
    top_probabilities = top[1].tolist() if top else []
    for row, (image, label) in enumerate(zip(indices, labels, strict=True)):
        fields = images.name(image), images.classes[label] if label >= 0 else "", confidences[row]
        if not (unknown_scores or top):
            yield Prediction(*fields)
            continue
        prediction = DetailedPrediction(*fields)
        if unknown_scores:
            prediction.unknown_score = unknown_scores[row]
        if top:
            names = [images.classes[index] for index in top_classes[row]]
            prediction.top = list(zip(names, top_probabilities[row], strict=True))
        yield prediction


def save_predictions(destination: Destination, name: str, predictions: Iterable[Prediction]) -> None:
    """Write the predictions to the file of this `name`, as they are computed."""
    with (
        destination.replacing(name) as (partial,),
        partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        write_predictions(file, predictions, {})


def write_predictions(
    file: TextIO, predictions: Iterable[Prediction], further: Mapping[str, list[str]]
) -> None:
    """Write a CSV with a heading. `further` has more columns of class names, by their titles."""
    writer = csv.writer(file)
    for number, row in enumerate(predictions):
        # Paths are absolute, so only a class name can start as a spreadsheet formula does.
        cells = {"path": row.path, "label": as_text(row.label), "confidence": f"{row.confidence:.4f}"}
        unknown_score = getattr(row, "unknown_score", None)
        if unknown_score is not None:
            cells["unknown_score"] = f"{unknown_score:.4f}"
        for rank, (name, share) in enumerate(getattr(row, "top", ()), 1):
            cells |= {f"top_{rank}": as_text(name), f"top_{rank}_confidence": f"{share:.4f}"}
        cells |= {title: as_text(column[number]) for title, column in further.items()}
        if number == 0:
            writer.writerow(cells)
        writer.writerow(cells.values())


def as_text(cell: str) -> str:
    """The cell in a form that a spreadsheet does not take for a formula."""
    return "'" + cell if re.match(r"\s*[=+@-]", cell) else cell
