"""The matplotlib figures of the commands `figure` and `sweep`."""

import io
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from audoformer.settings import shown

FORMATS = (".png", ".pdf", ".svg")
FEWEST_TO_EMBED = 4
_DPI = 150
_LONGEST_NAME = 24
_COLOURS = [f"C{number}" for number in range(10)]
_MARKERS = "o^sP"
_PLAIN_TEXT: Any = {"text.parse_math": False}
"""Keeps matplotlib from reading a `$` in a class's name as the start of a formula."""
FIGURE = "figure"
"""The kind of command that writes a figure, as the write guard's ledger names it."""


@matplotlib.rc_context(_PLAIN_TEXT)
def as_file(figure: Figure, suffix: str) -> bytes:
    """The figure as the content of a file with one of the `FORMATS`."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=suffix[1:].lower(), dpi=_DPI)
    return buffer.getvalue()


@matplotlib.rc_context(_PLAIN_TEXT)
def plot_sweep(points: Sequence[Mapping[str, Any]], accuracies: Sequence[float]) -> Figure:
    """Accuracy against the sweep's first setting, with a line for each combination of the others."""
    along, *others = points[0]
    lines: dict[str, dict[str, float]] = {}
    for point, accuracy in zip(points, accuracies, strict=True):
        label = ", ".join(f"{name} = {shown(name, point[name])}" for name in others)
        lines.setdefault(label, {})[shown(along, point[along])] = accuracy
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.subplots()
    for label, line in lines.items():
        axes.plot(list(line), list(line.values()), marker="o", label=label)
    axes.set(xlabel=along, ylabel="accuracy (%)")
    axes.grid(alpha=0.3)
    if others:
        figure.legend(loc="outside right upper", fontsize="small")
    return figure


@matplotlib.rc_context(_PLAIN_TEXT)
def plot_heat_maps(
    pictures: Sequence[np.ndarray],
    columns: Sequence[tuple[str, Sequence[np.ndarray], Sequence[str]]],
) -> Figure:
    """A grid with a row for each picture, which is followed by the picture under each column's heat map.

    A column has a title and, for each picture, a map and a caption.
    """
    figure = Figure(figsize=(1.7 * (len(columns) + 1), 1.9 * len(pictures) + 0.3), layout="constrained")
    grid = figure.subplots(len(pictures), len(columns) + 1, squeeze=False)
    whole = (0, 1, 0, 1)
    for row, (cells, picture) in enumerate(zip(grid, pictures, strict=True)):
        for axes in cells:
            axes.imshow(picture, extent=whole)
            axes.set(xticks=[], yticks=[])
        for axes, (title, maps, captions) in zip(cells[1:], columns, strict=True):
            axes.imshow(maps[row], extent=whole, cmap="turbo", alpha=0.5, interpolation="bilinear")
            axes.set_xlabel(captions[row], fontsize="small")
            axes.set_title("" if row else title, fontsize="small")
    return figure


@matplotlib.rc_context(_PLAIN_TEXT)
def feature_maps(panels: Sequence[tuple[str, np.ndarray, Sequence[str], np.ndarray]]) -> Figure:
    """Scatter plots of embedded features, side by side.

    A panel has a title, the target's points, their classes, and the source's points. Its points are marked by
    their domain or, if it has none of the source's, by their class.
    """
    counts = Counter(name for _, _, names, _ in panels for name in names)
    styles = [(colour, marker) for marker in _MARKERS for colour in _COLOURS]
    commonest = sorted(name for name, _ in counts.most_common(len(styles)))
    figure = Figure(figsize=(4.2 * len(panels), 4.6 + 0.2 * (len(commonest) // 5)), layout="constrained")
    all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
    legend = {}
    for axes, (title, target, names, source) in zip(all_axes, panels, strict=True):
        if len(source):
            groups = [("source", source, "tab:red", "o"), ("target", target, "black", "o")]
        else:
            groups = [
                (name, target[np.equal(names, name)], colour, marker)
                for name, (colour, marker) in zip(commonest, styles, strict=False)
            ]
            if len(counts) > len(commonest):
                groups.append(("other classes", target[~np.isin(names, commonest)], "#d0d7de", "."))
        for name, points, colour, marker in groups:
            legend[name] = axes.scatter(*points.T, s=9, color=colour, marker=marker, linewidths=0)
        axes.set(title=title, xticks=[], yticks=[])
    figure.legend(
        list(legend.values()),
        [_shortened(name) for name in legend],
        loc="outside lower center",
        ncols=min(len(legend), 3 * len(panels) - 1),
        markerscale=2,
        fontsize=8,
        frameon=False,
    )
    return figure


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"


def embedded(features: np.ndarray) -> np.ndarray:
    """The t-SNE embedding, [N, 2], of features of unit length."""
    from sklearn.manifold import TSNE

    # A random start, since the usual one divides by zero where the rows are all alike.
    tsne = TSNE(perplexity=min(30, (len(features) - 1) / 3), max_iter=500, init="random", random_state=0)
    return np.asarray(tsne.fit_transform(features.astype(np.float32)))
