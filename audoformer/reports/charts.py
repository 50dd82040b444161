"""The report's charts. Users' text is never read as mathtext."""

from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from audoformer.reports.plots import PLAIN_TEXT, short

BEFORE, AFTER = "#9aa5b1", "#1f6feb"
_BARS_IN_A_PANEL = 35
_NUMBERED_CELLS = 20


def curves(series: Sequence[tuple[str, str, Sequence[tuple[int, float]]]]) -> Figure:
    """A small panel for each title, name of the axis, and points."""
    rows = -(-len(series) // 3)
    figure = Figure(figsize=(10, 2.3 * rows), layout="constrained")
    for number, (name, along, points) in enumerate(series, 1):
        axes = figure.add_subplot(rows, 3, number)
        axes.plot(
            *zip(*points, strict=True), color=AFTER, marker="o" if len(points) < 30 else None, markersize=4
        )
        axes.set_title(name, fontsize=10, loc="left")
        axes.set_xlabel(along, fontsize=8)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        _plain(axes)
    return figure


@matplotlib.rc_context(PLAIN_TEXT)
def bars(names: Sequence[str], before: Sequence[float], after: Sequence[float], unit: str) -> Figure:
    """A pair of bars for each class."""
    panels = np.array_split(np.arange(len(names)), -(-len(names) // _BARS_IN_A_PANEL))
    figure = Figure(figsize=(10, 0.9 + 0.23 * len(panels[0])), layout="constrained")
    for axes, rows in zip(
        figure.subplots(1, len(panels), squeeze=False, sharex=True)[0], panels, strict=True
    ):
        places = np.arange(len(rows))
        axes.barh(places - 0.2, np.take(before, rows), 0.4, color=BEFORE, label="before")
        axes.barh(places + 0.2, np.take(after, rows), 0.4, color=AFTER, label="after")
        axes.set_yticks(places, [short(names[row]) for row in rows])
        axes.set(ylim=(len(panels[0]) - 0.5, -0.5), xlabel=unit)
        _plain(axes)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=2, frameon=False)
    return figure


@matplotlib.rc_context(PLAIN_TEXT)
def confusion(names: Sequence[str], counts: np.ndarray) -> Figure:
    """Shaded by each true class's share."""
    side = min(10, 3.5 + 0.22 * len(names))
    figure, size = Figure(figsize=(side, side), layout="constrained"), min(9, 480 / len(names))
    axes = figure.subplots()
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    axes.imshow(shares**0.5, cmap="Blues", vmin=0, vmax=1)  # the root, so that rare mistakes still show
    axes.set_xticks(range(len(names)), list(map(short, names)), rotation=90, fontsize=size)
    axes.set_yticks(range(len(names)), list(map(short, names)), fontsize=size)
    axes.set(xlabel="predicted", ylabel="true")
    for row, column in np.argwhere(counts) if len(names) <= _NUMBERED_CELLS else ():
        colour = "white" if shares[row, column] > 0.4 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", fontsize=8, color=colour)
    return figure


def _plain(axes: Any) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
