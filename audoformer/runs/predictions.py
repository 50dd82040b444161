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
"""The kind of command, in the ledger."""


class Prediction(NamedTuple):
    """One image, as a row of `predictions.csv`."""

    path: str
    label: str
    """Empty for an image of no known class."""
    confidence: float


class DetailedPrediction(Prediction):
    """It unpacks as the same three fields."""

    unknown_score: float
    """From a model that was adapted with `unknown`."""
    top: list[tuple[str, float]]
    """With `top_k`: the likeliest classes and their probabilities, from the first."""


class Decision(NamedTuple):
    labels: Tensor
    """-1 is none of the classes."""
    confidence: Tensor
    """The likeliest class's probability."""
    unknown_scores: Tensor | None

    def rows(self, indices: Tensor) -> "Decision":
        scores = None if self.unknown_scores is None else self.unknown_scores[indices]
        return Decision(self.labels[indices], self.confidence[indices], scores)


def decide(model: AudoFormer, outputs: Outputs) -> Decision:
    """On the CPU."""
    confidence, labels = outputs.logits.cpu().softmax(dim=1).max(dim=1)
    scores = model.detector.scores(outputs.embeddings, outputs.logits).cpu() if model.detector else None
    return decision_of(model, labels, confidence, scores)


def decision_of(model: AudoFormer, likeliest: Tensor, confidence: Tensor, scores: Tensor | None) -> Decision:
    if model.detector is None or scores is None:
        return Decision(likeliest, confidence, None)
    return Decision(likeliest.where(scores <= model.detector.threshold.cpu(), -1), confidence, scores)


def prediction_rows(
    images: ImageSet, indices: Sequence[int], decision: Decision, top: tuple[Tensor, Tensor] | None = None
) -> Iterator[Prediction]:
    """`top` has the likeliest classes of each row, and their probabilities."""
    names, details = [*images.classes, ""], {}
    if decision.unknown_scores is not None:
        details["unknown_score"] = decision.unknown_scores.tolist()
    if top:
        pairs = zip(top[0].tolist(), top[1].tolist(), strict=True)
        details["top"] = [[(names[at], share) for at, share in zip(*pair, strict=True)] for pair in pairs]
    columns = indices, decision.labels.tolist(), decision.confidence.tolist(), *details.values()
    for at, label, confidence, *values in zip(*columns, strict=True):
        row = (DetailedPrediction if details else Prediction)(images.name(at), names[label], confidence)
        for name, value in zip(details, values, strict=True):
            setattr(row, name, value)
        yield row


def save_predictions(destination: Destination, name: str, predictions: Iterable[Prediction]) -> None:
    with (
        destination.replacing(name) as (partial,),
        partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        write_predictions(file, predictions, {})


def write_predictions(
    file: TextIO, predictions: Iterable[Prediction], further: Mapping[str, list[str]]
) -> None:
    """`further` has more columns of class names."""
    writer = csv.writer(file)
    for number, row in enumerate(predictions):
        # Paths are absolute, so only a class name can start as a spreadsheet formula does.
        cells = {"path": row.path, "label": as_text(row.label), "confidence": f"{row.confidence:.4f}"}
        if (score := getattr(row, "unknown_score", None)) is not None:
            cells["unknown_score"] = f"{score:.4f}"
        for rank, (name, share) in enumerate(getattr(row, "top", ()), 1):
            cells |= {f"top_{rank}": as_text(name), f"top_{rank}_confidence": f"{share:.4f}"}
        cells |= {title: as_text(column[number]) for title, column in further.items()}
        if number == 0:
            writer.writerow(cells)
        writer.writerow(cells.values())


def as_text(cell: str) -> str:
    """The cell in a form that a spreadsheet does not take for a formula."""
    return "'" + cell if re.match(r"\s*[=+@-]", cell) else cell
