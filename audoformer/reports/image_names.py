"""The names of a run's images, in the order of its stored arrays."""

import csv
import io
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from audoformer.files import read_text

_LARGEST_FILE = 2**31
_ROUNDING = 1e-4  # predictions.csv gives a confidence to four places

_Row = dict[str, str]


def image_names(analysis: Mapping[str, np.ndarray], predictions: Path) -> list[str]:
    """The names that `analysis.safetensors` holds or, up to format 3, those in `predictions.csv`.

    The user may have sorted that file. So its rows are tried as they stand and in the order of a folder's
    listing, and an order is accepted only if it gives the predictions that the run stored.
    """
    if "names" in analysis:
        return os.fsdecode(analysis["names"].tobytes()).split("\0")
    rows = _read_rows(predictions)
    if len(rows) != len(analysis["labels"]):
        raise ValueError(f"{predictions.name} has {len(rows):,} rows, not {len(analysis['labels']):,}")
    for ordered in (rows, sorted(rows, key=_place_in_listing)):
        if _gives_stored_predictions(ordered, analysis):
            return [row["path"] for row in ordered]
    raise ValueError(
        f"{predictions.name} was sorted or edited, and a run of an earlier release needs it unchanged. "
        "Put it back, or adapt again"
    )


def _read_rows(file: Path) -> list[_Row]:
    text = read_text(file, _LARGEST_FILE, errors="surrogateescape")
    heading = text.partition("\n")[0]
    separator = max(",;\t", key=heading.count)
    return list(csv.DictReader(io.StringIO(text), delimiter=separator, restval=""))


def _place_in_listing(row: _Row) -> tuple[int, tuple[str, ...]]:
    """A dataset's items are listed by their position, and a folder's files by their paths."""
    name = row["path"]
    return (int(name), ()) if name.isdecimal() else (0, Path(name).parts)


def _gives_stored_predictions(rows: list[_Row], analysis: Mapping[str, np.ndarray]) -> bool:
    confidences = [float(row["confidence"].replace(",", ".")) for row in rows]
    if not np.allclose(confidences, analysis["confidence_after"], rtol=0, atol=_ROUNDING):
        return False
    # A spreadsheet may respell a label, as `01` to `1`, so it is enough that each class has one spelling.
    classes = analysis["predicted_after"].tolist()
    spellings = {(index, row["label"]) for index, row in zip(classes, rows, strict=True)}
    return len(spellings) == len(set(classes))
