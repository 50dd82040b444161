"""Draws figures from numbers and pictures. Users' text is never read as mathtext."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from audoformer.model.storage import replacing

FORMATS = (".png", ".pdf", ".svg")
_PLAIN_TEXT: Any = {"text.parse_math": False}


def _save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=150)


@matplotlib.rc_context(_PLAIN_TEXT)
def plot_sweep(points: Sequence[Mapping[str, Any]], accuracies: Sequence[float], path: Path) -> None:
    """The first setting runs along the axis, with a line for each combination of the others."""
    along, *others = points[0]
    lines: dict[str, dict[str, float]] = {}
    for point, accuracy in zip(points, accuracies, strict=True):
        lines.setdefault(", ".join(f"{name} = {point[name]}" for name in others), {})[str(point[along])] = (
            accuracy
        )
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.subplots()
    for label, line in lines.items():
        axes.plot(list(line), list(line.values()), marker="o", label=label)
    axes.set(xlabel=along, ylabel="accuracy (%)")
    axes.grid(alpha=0.3)
    if others:
        figure.legend(loc="outside right upper", fontsize="small")
    _save(figure, path)


@matplotlib.rc_context(_PLAIN_TEXT)
def plot_heat_maps(
    pictures: Sequence[np.ndarray],
    columns: Sequence[tuple[str, Sequence[np.ndarray], Sequence[str]]],
    path: Path,
) -> None:
    """A row for each picture. A column has a title and, for each picture, a map and a caption."""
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
    _save(figure, path)


@matplotlib.rc_context(_PLAIN_TEXT)
def plot_feature_maps(panels: Sequence[tuple[str, np.ndarray, np.ndarray, np.ndarray]], path: Path) -> None:
    """A panel has a title, the target's points, their classes, and the source's points, which may be none."""
    figure = Figure(figsize=(4.2 * len(panels), 4.4), layout="constrained")
    for axes, (title, target, classes, source) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True
    ):
        if len(source):
            axes.scatter(*source.T, s=5, color="tab:red", label="source")
            axes.scatter(*target.T, s=5, color="black", label="target")
            axes.legend(markerscale=3)
        else:
            axes.scatter(*target.T, s=5, color=matplotlib.colormaps["tab20"](classes * 3 % 20))
        axes.set(title=title, xticks=[], yticks=[])
    _save(figure, path)
