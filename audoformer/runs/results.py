"""What a stage found: its summary, and its predictions as a CSV."""

import csv
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from audoformer.errors import InputError
from audoformer.files import replacing, require_writable


class Prediction(NamedTuple):
    path: str
    label: str
    confidence: float


@dataclass(frozen=True)
class Summary:
    """What a stage did, as in its `summary.json`. Accuracies are percentages, and None without labels."""

    stage: str
    images: int
    scored_images: int
    accuracy_before: float | None
    accuracy_after: float | None
    mean_class_accuracy_before: float | None
    mean_class_accuracy_after: float | None
    class_accuracy_before: dict[str, float] | None
    class_accuracy_after: dict[str, float] | None
    changed_predictions: int
    health: dict[str, Any] | None
    seconds: float
    resumed_from_step: int
    device: str
    processes: int
    backends: dict[str, Any]
    warnings: list[str]
    inputs: dict[str, Any]


def require_predictions_file(file: Path) -> None:
    """Only earlier predictions may be replaced: any other CSV may be someone's labels."""
    if file.is_dir() or file.suffix.lower() != ".csv":
        raise InputError(f"--out must name a .csv file, not {file}.")
    require_writable(file.parent)
    if file.exists():
        with file.open("rb") as content:
            heading = content.readline(100).strip()
        if heading not in (b"", ",".join(Prediction._fields).encode()):
            raise InputError(f"{file} exists and does not hold predictions. Choose another --out.")


def save_predictions(path: Path, predictions: Iterable[Prediction]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        replacing(path) as partial,
        partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        write_predictions(file, predictions)


def write_predictions(file: TextIO, predictions: Iterable[Prediction]) -> None:
    writer = csv.writer(file)
    writer.writerow(Prediction._fields)
    # Paths are absolute, so only a class name can start as a spreadsheet formula does.
    writer.writerows((row.path, as_text(row.label), f"{row.confidence:.4f}") for row in predictions)


def as_text(cell: str) -> str:
    """The cell in a form that a spreadsheet does not take for a formula."""
    return "'" + cell if re.match(r"\s*[=+@-]", cell) else cell
