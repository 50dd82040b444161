"""The files that a stage leaves behind."""

import csv
import json
import os
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from audoformer.errors import InputError
from audoformer.model.network import AudoFormer
from audoformer.model.storage import CONFIG, FORMAT_VERSION, WEIGHTS, replacing, save_model, write_json
from audoformer.training.distributed import is_writer

METRICS = "metrics.jsonl"
SUMMARY = "summary.json"
PREDICTIONS = "predictions.csv"


class Prediction(NamedTuple):
    path: str
    label: str
    confidence: float


@dataclass(frozen=True)
class Summary:
    """What a stage did, as in its `summary.json`. Accuracies are percentages, and None without labels."""

    stage: str
    images: int
    accuracy_before: float | None
    accuracy_after: float | None
    mean_class_accuracy_before: float | None
    mean_class_accuracy_after: float | None
    class_accuracy_before: dict[str, float] | None
    class_accuracy_after: dict[str, float] | None
    changed_predictions: int
    seconds: float
    resumed_from_step: int
    device: str
    processes: int
    backends: dict[str, Any]
    warnings: list[str]


class RunFolder:
    """Only the writing process touches the disk."""

    def __init__(self, path: str | Path, overwrite: bool) -> None:
        self.path = Path(path).expanduser()
        if any((self.path / stage / CONFIG).exists() for stage in ("source", "adapted")):
            raise InputError(
                f"{path} holds the stages of a `run`, which a model there would hide. Use another --out."
            )
        held = [name for name in (SUMMARY, WEIGHTS, CONFIG, PREDICTIONS) if (self.path / name).exists()]
        if held and not overwrite:
            raise InputError(f"{path} already holds a run ({held[0]}). Use another --out, or --overwrite.")
        require_writable(self.path)
        # A run that is being overwritten stays whole until the new one has finished.
        self._metrics = self.path / (f"new-{METRICS}" if held else METRICS)

    def start(self) -> None:
        if is_writer():
            self.path.mkdir(parents=True, exist_ok=True)
            self._metrics.write_bytes(b"")

    def log(self, line: dict[str, Any]) -> None:
        if is_writer():
            with self._metrics.open("a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")

    def save_results(
        self, model: AudoFormer, settings: dict[str, Any], predictions: Iterable[Prediction] | None
    ) -> None:
        if is_writer():
            save_model(model, settings, self.path)
            self._metrics.replace(self.path / METRICS)
            if predictions is None:
                (self.path / PREDICTIONS).unlink(missing_ok=True)  # an overwritten run's
            else:
                write_predictions(self.path / PREDICTIONS, predictions)

    def save_summary(self, summary: Summary) -> None:
        if is_writer():
            write_json(self.path / SUMMARY, {"format_version": FORMAT_VERSION, **asdict(summary)})


def require_writable(folder: Path) -> None:
    """Refuse now what would otherwise fail after the work is done."""
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"Cannot write to {folder}: {existing} is a file, not a folder.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write to {folder}: {existing} is not writable.")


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


def write_predictions(path: Path, predictions: Iterable[Prediction]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        replacing(path) as partial,
        partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(Prediction._fields)
        # Paths are absolute, so only a class name can start as a spreadsheet formula does.
        writer.writerows((row.path, as_text(row.label), f"{row.confidence:.4f}") for row in predictions)


def as_text(cell: str) -> str:
    """The cell in a form that a spreadsheet does not take for a formula."""
    return "'" + cell if re.match(r"\s*[=+@-]", cell) else cell
