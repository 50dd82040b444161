"""The numbers behind the report's charts.

The template draws them as HTML and SVG, so that their text stays readable at any width and in any script.
"""

import json
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from audoformer.reports.stored_run import StoredRun
from audoformer.runs.names import METRICS

_MOST_BARS = 32
_MOST_CONFUSED_CLASSES = 12
_FEWEST_POINTS = 3
_MOST_POINTS = 300
_CURVE_TITLES = {
    "loss": "training loss",
    "im": "uncertainty of the predictions",
    "cst": "disagreement with the labelling",
    "holdout_accuracy": "held-out accuracy",
}


class Bars(NamedTuple):
    """A percentage for each class, before and after the adaptation."""

    rows: list[tuple[str, float, float]]
    left_out: int
    """How many further classes there is no room for."""


class Confusion(NamedTuple):
    """A confusion matrix. A row is a true class, and a column a predicted one."""

    names: list[str]
    counts: list[list[int]]
    """Each row has one more entry than there are `names`: the images predicted as anything else."""
    has_other_column: bool


class Curve(NamedTuple):
    title: str
    points: str
    """For an SVG polyline, in a box of 100 by 100."""
    lowest: float
    highest: float
    last_step: int


def class_shares(run: StoredRun) -> Bars:
    """The share of the images that is predicted as each class, the commonest first."""
    before = Counter(run.before[run.compared].tolist())
    after = Counter(run.after[run.compared].tolist())
    classes = sorted(before.keys() | after.keys(), key=lambda index: (-after[index] - before[index], index))
    percent = 100 / int(run.compared.sum())
    rows = [(run.class_name(index), percent * before[index], percent * after[index]) for index in classes]
    return _first_bars(rows)


def class_accuracy(run: StoredRun) -> Bars:
    """The accuracy on each class that has labelled images, the lowest first."""
    before = run.summary.class_accuracy_before or {}
    after = run.summary.class_accuracy_after or {}
    return _first_bars([(name, before[name], after[name]) for name in sorted(after, key=after.__getitem__)])


def confusion(run: StoredRun) -> Confusion | None:
    """The adapted model's confusion matrix, or None if it makes no mistake.

    Of many classes, it has those of the commonest mistakes.
    """
    is_labelled = run.labels >= 0
    truth = run.labels[is_labelled].tolist()
    pairs = Counter(zip(truth, run.after[is_labelled].tolist(), strict=True))
    mistakes = [(true, predicted) for (true, predicted), _ in pairs.most_common() if true != predicted]
    if not mistakes:
        return None
    totals = Counter(truth)
    by_priority = dict.fromkeys([*(index for mistake in mistakes for index in mistake), *totals])
    shown = sorted(list(by_priority)[:_MOST_CONFUSED_CLASSES])
    counts = []
    for true in shown:
        row = [pairs[true, predicted] for predicted in shown]
        counts.append([*row, totals[true] - sum(row)])
    return Confusion([run.class_name(index) for index in shown], counts, any(row[-1] for row in counts))


def training_curves(folder: Path) -> list[Curve]:
    """A curve for each logged figure that has enough points to show a course."""
    lines = [json.loads(line) for line in (folder / METRICS).read_bytes().splitlines()]
    lines = [line for line in lines if line["event"] != "distil"]
    curves = []
    for key, title in _CURVE_TITLES.items():
        points = np.array([(line["step"], line[key]) for line in lines if key in line], dtype=float)
        if len(points) >= _FEWEST_POINTS and np.ptp(points, axis=0).all():
            curves.append(_curve(title, points))
    return curves


def _first_bars(rows: list[tuple[str, float, float]]) -> Bars:
    return Bars(rows[:_MOST_BARS], max(len(rows) - _MOST_BARS, 0))


def _curve(title: str, points: np.ndarray) -> Curve:
    """`points` has a step and a value in each row. A long log is averaged over groups of steps."""
    groups = np.array_split(points, min(len(points), _MOST_POINTS))
    steps, values = np.array([group.mean(axis=0) for group in groups]).T
    across = 100 * steps / steps.max()
    down = 100 * (values.max() - values) / np.ptp(values)
    line = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(across, down, strict=True))
    return Curve(title, line, float(values.min()), float(values.max()), int(points[:, 0].max()))
