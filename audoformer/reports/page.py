"""Gathers what a run folder holds, and fills the page's template with it."""

import base64
import io
import itertools
import json
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from audoformer.errors import InputError
from audoformer.models.network import AudoFormer
from audoformer.models.vit_backbone import ViTBackbone
from audoformer.reporting import Reporter
from audoformer.reports import charts, plots, saliency
from audoformer.reports.checking import check_run
from audoformer.reports.stored_run import StoredRun, finished_folder
from audoformer.reports.wording import outcome_sentences
from audoformer.runs import review
from audoformer.runs.destination import Destination
from audoformer.runs.folder import RUN, read_summary
from audoformer.runs.names import METRICS, REPORT, REVIEW
from audoformer.runs.results import Summary
from audoformer.runs.storage import load_model

_MOST_CLASSES = 100
_GALLERY = 24
_MOST_REVIEWED = 300
_THUMBNAIL = 128
_TO_LABEL = 224
_ATTENDED = 8
_MAPPED = 1500
_BY_STEP = {
    "loss": "training loss",
    "im": "uncertainty of the predictions",
    "cst": "disagreement with the labelling",
    "holdout_accuracy": "held-out accuracy",
}
_BY_LABELLING = {"changed_share": "share of predictions changed", "effective_classes": "classes in use"}


def write_report(run: Path, reporter: Reporter) -> Path:
    folder = finished_folder(run)
    destination = Destination(run, RUN, reporter=reporter)
    Destination(folder, RUN).require_unlocked()
    destination.require([REPORT])
    summary = read_summary(folder)
    model, settings = load_model(folder)
    reporter.say("Drawing the report")
    target = _Sections(StoredRun(folder), model) if summary.stage == "adapt" else None
    try:
        content = {"curves": _curves(folder, summary)} | (target.sections() if target else {})
    except (OSError, KeyError, IndexError, ValueError) as error:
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
        name=run.resolve().name, summary=summary, settings=settings, classes=model.classes, **content
    )
    destination.write({REPORT: page.encode(errors="replace")})
    return run / REPORT


def _curves(folder: Path, summary: Summary) -> str:
    lines = [
        line
        for line in map(json.loads, (folder / METRICS).read_bytes().splitlines())
        if line["event"] != "distil"
    ]
    panels = []
    if summary.health:
        refreshes = [line for line in lines if line["event"] == "refresh"]
        rounds = [summary.health["before"], *refreshes, summary.health["after"]]
        for key, title in _BY_LABELLING.items():
            points = [(number, line[key]) for number, line in enumerate(rounds) if key in line]
            panels.append((title, "labelling (0: the original model)", points))
    for key, title in _BY_STEP.items():
        panels.append((title, "training step", [(line["step"], line[key]) for line in lines if key in line]))
    return _drawn(charts.curves([panel for panel in panels if panel[2]]))


class _Sections:
    """The sections on an adaptation's images."""

    def __init__(self, run: StoredRun, model: AudoFormer) -> None:
        self.run, self.model, self.stored = run, model, run.stored

    def sections(self) -> dict[str, Any]:
        run, summary = self.run, self.run.summary
        counts = [
            np.bincount(part[part >= 0], minlength=len(run.classes)) for part in (run.before, run.after)
        ]
        shown, sampled = _commonest(counts[0] + counts[1]), self.stored["sampled"]
        old, new = (100 * count[shown] / len(run.after) for count in counts)
        content, self._blind = self._review()
        by_score = (-self.stored.get("unknown_scores", np.zeros(len(run.after)))).argsort(kind="stable")
        return (
            content
            | {
                "evidence": outcome_sentences(summary),
                "shown_classes": len(shown),
                "shares": _drawn(charts.bars(self._names(shown), old, new, "% of the images"))
                if len(shown)
                else None,
                "feature_map": self._feature_map(),
                "attention": self._attention(sampled),
                "changed": self._gallery(run.review_order[::-1]),
                "unsure": self._gallery(self.stored["confidence_after"].argsort(kind="stable")),
                "unknown_images": self._gallery(by_score[run.after[by_score] < 0]),
                "unknown_count": int((run.after < 0).sum()) if "unknown_scores" in self.stored else None,
            }
            | (self._scores() if summary.scored_images else {})
        )

    def _review(self) -> tuple[dict[str, Any], set[int]]:
        """The section, and the images that no other may show: it would say which answer is the new one."""
        run = self.run
        try:
            listed = run.sheet().listing.rows if (run.folder / REVIEW).exists() else []
            found = ((row.line, run.image_at(row.path)) for row in listed)
            rows = [(line, at) for line, at in found if at is not None and run.before[at] != run.after[at]]
            rows = rows[:_MOST_REVIEWED]
            checked = check_run(run, Reporter(quiet=True)) if rows else None
            problem = None
        except InputError as error:
            rows, checked, problem = (
                list(enumerate(run.review_order[: review.FIRST_DRAW], 2)),
                None,
                str(error),
            )
        cards = [
            self._card(at, self.run.picture(at), _TO_LABEL)
            | {"line": line, "answers": sorted(run.class_name(part[at]) for part in (run.before, run.after))}
            for line, at in rows
        ]
        checked = checked if checked and checked.labelled else None
        content = {"review": cards, "review_file": REVIEW, "checked": checked, "review_problem": problem}
        return content, {at for _, at in rows}

    def _names(self, indices: Iterable[int]) -> list[str]:
        return list(map(self.run.class_name, indices))

    def _scores(self) -> dict[str, Any]:
        from sklearn.metrics import confusion_matrix

        run = self.run
        truth, predicted = run.labels[run.labels >= 0], run.after[run.labels >= 0]
        names = self._names(_commonest(np.bincount(truth)))
        old, new = (
            [(scores or {})[name] for name in names]
            for scores in (run.summary.class_accuracy_before, run.summary.class_accuracy_after)
        )
        shown = _commonest(np.bincount(np.concatenate([truth, predicted]) + 1)) - 1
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
        names = self._names(self.run.before[rows]), self._names(self.run.after[rows])
        panels = zip(("before", "after"), points, names, strict=True)
        return _drawn(plots.feature_maps([(*panel, points[0][:0]) for panel in panels]))

    def _attention(self, rows: np.ndarray) -> list[dict[str, Any]] | None:
        if not isinstance(self.model.backbone, ViTBackbone):
            return None
        cards = []
        for row in [row for row in rows if row not in self._blind][:_ATTENDED]:
            if picture := self.run.picture(row):
                image = self.model.preprocess(picture)[None]
                heat = saliency.class_attention(self.model, image)[0]
                overlay = plots.overlaid(saliency.as_pictures(self.model, image)[0], heat, _THUMBNAIL)
                cards.append(self._card(row, overlay))
        return cards

    def _gallery(self, rows: Iterable[int]) -> list[dict[str, Any]]:
        shown = itertools.islice((row for row in rows if row not in self._blind), _GALLERY)
        return [self._card(row, self.run.picture(row)) for row in shown]

    def _card(self, row: int, picture: Image.Image | None, side: int = _THUMBNAIL) -> dict[str, Any]:
        run, source = self.run, None
        if picture:
            picture.thumbnail((side, side))
            picture.save(buffer := io.BytesIO(), "JPEG", quality=85)
            source = _data_url("jpeg", buffer)
        return {
            "source": source,
            "name": Path(run.names[row]).name,
            "before": run.class_name(run.before[row]),
            "after": run.class_name(run.after[row]),
            "confidence": float(self.stored["confidence_after"][row]) if run.after[row] >= 0 else None,
            "truth": run.classes[run.labels[row]] if run.labels[row] >= 0 else None,
        }


def _commonest(counts: np.ndarray) -> np.ndarray:
    """The classes that occur, in the model's order, and of too many only the commonest."""
    order = np.argsort(-counts, kind="stable")[:_MOST_CLASSES]
    return np.sort(order[counts[order] > 0])


def _drawn(figure: Figure) -> str:
    with warnings.catch_warnings(action="ignore"):  # about letters that the font lacks
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=130)
    return _data_url("png", buffer)


def _data_url(kind: str, buffer: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
