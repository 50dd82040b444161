"""Draws figures from numbers and pictures. Users' text is never read as mathtext."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from audoformer.files import replacing
from audoformer.settings import shown

FORMATS = (".png", ".pdf", ".svg")
FEWEST_TO_EMBED = 4
PLAIN_TEXT: Any = {"text.parse_math": False}


def save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=150)


@matplotlib.rc_context(PLAIN_TEXT)
def plot_sweep(points: Sequence[Mapping[str, Any]], accuracies: Sequence[float], path: Path) -> None:
    """The first setting runs along the axis, with a line for each combination of the others."""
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
    save(figure, path)


@matplotlib.rc_context(PLAIN_TEXT)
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
    save(figure, path)


@matplotlib.rc_context(PLAIN_TEXT)
def feature_maps(panels: Sequence[tuple[str, np.ndarray, np.ndarray, np.ndarray]]) -> Figure:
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
    return figure


def embedded(features: np.ndarray) -> np.ndarray:
    """[N, 2]: t-SNE of unit-length rows."""
    from sklearn.manifold import TSNE

    # A random start, since the usual one divides by zero where the rows are all alike.
    tsne = TSNE(perplexity=min(30, (len(features) - 1) / 3), max_iter=500, init="random", random_state=0)
    return np.asarray(tsne.fit_transform(features.astype(np.float32)))


def overlaid(picture: np.ndarray, heat: np.ndarray, side: int) -> Image.Image:
    """A picture, from 0 to 1, under a map of any scale."""
    scaled = Image.fromarray((heat / max(heat.max(), 1e-30)).astype(np.float32))
    smooth = np.asarray(scaled.resize((side, side), Image.Resampling.BICUBIC)).clip(0, 1)
    colours = Image.fromarray(matplotlib.colormaps["turbo"](smooth, bytes=True)[..., :3])
    return Image.blend(Image.fromarray((255 * picture).astype(np.uint8)).resize((side, side)), colours, 0.45)
