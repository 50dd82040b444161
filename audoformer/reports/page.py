"""Gathers what a run folder holds, and fills the page's template with it."""

import base64
import csv
import io
import json
import warnings
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from safetensors import SafetensorError
from safetensors.numpy import load_file

from audoformer.data.decoding import FORMATS, as_shown
from audoformer.errors import InputError
from audoformer.files import require_writable, write_together
from audoformer.model.network import AudoFormer
from audoformer.reporting import Reporter
from audoformer.reports import charts, plots, saliency
from audoformer.runs.folder import ANALYSIS, METRICS, PREDICTIONS, REPORT, SUMMARY, read_summary
from audoformer.runs.results import Summary
from audoformer.runs.storage import load_model

_MOST_CLASSES = 100
_GALLERY = 24
_THUMBNAIL = 128
_ATTENDED = 8
_MAPPED = 1500
_CURVES = {
    "loss": "loss",
    "im": "information loss",
    "cst": "pseudo-label loss",
    "holdout_accuracy": "held-out accuracy",
    "changed_share": "share of predictions changed",
    "agreement": "agreement of the two spaces",
    "effective_classes": "effective number of classes",
    "class_ami": "ClassAMI",
    "nuclear_norm": "nuclear norm",
}


def write_report(run: Path, reporter: Reporter) -> Path:
    folder = next((place for place in (run, run / "adapted") if (place / SUMMARY).is_file()), None)
    if folder is None:
        raise InputError(f"{run} holds no finished run: it has no {SUMMARY}.")
    require_writable(run)
    summary = read_summary(folder)
    model, settings = load_model(folder)
    reporter.say("Drawing the report")
    try:
        content = {"curves": _curves(folder, summary)}
        if summary.stage == "adapt":
            content |= _Target(folder, model, summary).sections()
    except (OSError, KeyError, IndexError, ValueError, SafetensorError) as error:
        raise InputError(
            f"Cannot report on {folder}: a file of the run is missing or was changed ({error})."
        ) from error
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html").render(
        name=run.resolve().name, summary=summary, settings=settings, classes=len(model.classes), **content
    )
    write_together(run, {REPORT: page.encode(errors="replace")})
    return run / REPORT


def _curves(folder: Path, summary: Summary) -> str:
    lines = [
        line
        for line in map(json.loads, (folder / METRICS).read_bytes().splitlines())
        if line["event"] != "distil"
    ]
    if summary.health:
        lines.append(summary.health["after"] | {"step": lines[-1]["step"]})
    series = {
        title: [(line["step"], line[key]) for line in lines if line.get(key) is not None]
        for key, title in _CURVES.items()
    }
    return _drawn(charts.curves({title: points for title, points in series.items() if points}))


class _Target:
    """The sections on an adaptation's images."""

    def __init__(self, folder: Path, model: AudoFormer, summary: Summary) -> None:
        self.model, self.summary, self.classes = model, summary, model.classes
        self.stored = load_file(folder / ANALYSIS)
        self.labels, self.before, self.after = (
            self.stored[key] for key in ("labels", "predicted_before", "predicted_after")
        )
        with (folder / PREDICTIONS).open(encoding="utf-8", errors="surrogateescape", newline="") as file:
            self.paths = [Path(row["path"]) for row in csv.DictReader(file)]
        if len(self.paths) != len(self.labels):
            raise ValueError(f"{PREDICTIONS} has {len(self.paths):,} rows, not {len(self.labels):,}")

    def sections(self) -> dict[str, Any]:
        counts = [np.bincount(part, minlength=len(self.classes)) for part in (self.before, self.after)]
        shown, sampled = _commonest(counts[0] + counts[1]), self.stored["sampled"]
        changed = sampled[self.before[sampled] != self.after[sampled]]
        old, new = (100 * count[shown] / len(self.after) for count in counts)
        return {
            "shown_classes": len(shown),
            "shares": _drawn(charts.bars(self._names(shown), old, new, "% of the images")),
            "feature_map": self._feature_map(),
            "attention": self._attention(sampled[:_ATTENDED]),
            "changed": self._gallery(changed),
            "unsure": self._gallery(self.stored["confidence_after"].argsort(kind="stable")),
        } | (self._scores() if self.summary.scored_images else {})

    def _names(self, indices: np.ndarray) -> list[str]:
        return [self.classes[at] for at in indices]

    def _scores(self) -> dict[str, Any]:
        from sklearn.metrics import confusion_matrix

        known = self.labels >= 0
        truth, predicted = self.labels[known], self.after[known]
        names = self._names(_commonest(np.bincount(truth)))
        old, new = (
            [(scores or {})[name] for name in names]
            for scores in (self.summary.class_accuracy_before, self.summary.class_accuracy_after)
        )
        shown = _commonest(np.bincount(np.concatenate([truth, predicted])))
        with warnings.catch_warnings(action="ignore"):  # about a matrix of one class
            counts = confusion_matrix(truth, predicted, labels=shown)
        return {
            "class_accuracy": _drawn(charts.bars(names, old, new, "% right")),
            "confusion": _drawn(charts.confusion(self._names(shown), counts)),
        }

    def _feature_map(self) -> str | None:
        rows = self.stored["sampled"][:_MAPPED]
        if len(rows) < plots.FEWEST_TO_EMBED:
            return None
        points = [
            plots.embedded(self.stored[f"features_{moment}"][:_MAPPED]) for moment in ("before", "after")
        ]
        panels = zip(("before", "after"), points, (self.before[rows], self.after[rows]), strict=True)
        return _drawn(plots.feature_maps([(*panel, points[0][:0]) for panel in panels]))

    def _attention(self, rows: np.ndarray) -> list[dict[str, Any]]:
        cards = []
        for row in rows:
            if picture := _opened(self.paths[row]):
                image = self.model.preprocess(picture)[None]
                heat = saliency.class_attention(self.model, image)[0]
                overlay = plots.overlaid(saliency.as_pictures(self.model, image)[0], heat, _THUMBNAIL)
                cards.append(self._card(row, overlay))
        return cards

    def _gallery(self, rows: np.ndarray) -> list[dict[str, Any]]:
        return [self._card(row, _opened(self.paths[row])) for row in rows[:_GALLERY]]

    def _card(self, row: int, picture: Image.Image | None) -> dict[str, Any]:
        source = None
        if picture:
            picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
            picture.save(buffer := io.BytesIO(), "JPEG", quality=85)
            source = _data_url("jpeg", buffer)
        return {
            "source": source,
            "name": self.paths[row].name,
            "before": self.classes[self.before[row]],
            "after": self.classes[self.after[row]],
            "confidence": float(self.stored["confidence_after"][row]),
            "truth": self.classes[self.labels[row]] if self.labels[row] >= 0 else None,
        }


def _commonest(counts: np.ndarray) -> np.ndarray:
    """The classes that occur, in the model's order, and of too many only the commonest."""
    order = np.argsort(-counts, kind="stable")[:_MOST_CLASSES]
    return np.sort(order[counts[order] > 0])


def _opened(path: Path) -> Image.Image | None:
    """None for an image that has moved since, or came from a `Dataset`."""
    try:
        with Image.open(path, formats=FORMATS) as image:
            return as_shown(image)
    except OSError:
        return None


def _drawn(figure: Figure) -> str:
    with warnings.catch_warnings(action="ignore"):  # about letters that the font lacks
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=130)
    return _data_url("png", buffer)


def _data_url(kind: str, buffer: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
