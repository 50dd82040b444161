"""Accuracy over a grid of settings, such as the paper's Figure 6 for alpha and beta."""

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from audoformer.core.caller_state import default_torch_state
from audoformer.errors import InputError
from audoformer.experiments.run_settings import check_adaptations, choose_settings
from audoformer.experiments.tables import Cell, Table
from audoformer.experiments.workspace import Workspace
from audoformer.jobs.choosing import adaptation, find_method
from audoformer.jobs.unused_settings import unused_by_the_method, without_unused
from audoformer.reports import plots
from audoformer.runs.destination import Destination
from audoformer.runs.inputs import input_files
from audoformer.runs.names import WEIGHTS
from audoformer.runs.opening import model_folder
from audoformer.settings import Job, given, resolve, shown
from audoformer.settings.effects import check_effects

MAX_POINTS = 1000
FIGURE_6 = {"alpha": (0.0, 0.1, 0.3, 0.5, 1.0), "beta": (0.0, 0.05, 0.1, 0.2, 0.5)}
_FIGURE_FILE = "sweep.png"
_SCORE_COLUMNS = {
    "before": "accuracy_before",
    "after": "accuracy_after",
    "mean class, after": "mean_class_accuracy_after",
}

Point = dict[str, Any]
"""One value for each setting that is varied."""


@default_torch_state()
def sweep(
    target: str | Path,
    out: str | Path,
    vary: Mapping[str, Sequence[Any]] = FIGURE_6,
    *,
    model: str | Path | None = None,
    source: str | Path | None = None,
    config: str | Path | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Table:
    """Adapt `model`, or models trained on `source`, to the labelled `target` at every point of the grid."""
    if (model is None) == (source is None):
        raise InputError("Give either --model, or --source to train the models too.")
    jobs: tuple[Job, ...] = ("adapt",) if source is None else ("source", "adapt")
    methods = [find_method(method) for method in vary.get("method", ()) if method is not None]
    fixed = choose_settings(settings, config, *jobs, methods=methods)
    points = _grid(vary, jobs, methods or [resolve(fixed).method])
    _require_effects(given(settings), fixed, points)
    given_model = None if model is None else _folder_with_weights(model)
    check_adaptations([fixed | point for point in points], given_model)

    workspace = Workspace(out, quiet)
    target = Path(target).expanduser()
    inputs = [file for point in points for file in input_files(fixed | point, target, source, config)]
    workspace.require_tables(["sweep"], inputs)
    figure_destination = Destination(workspace.path, plots.FIGURE, inputs, workspace.reporter)
    figure_destination.require([_FIGURE_FILE])

    summaries = []
    for point in points:
        chosen = fixed | point
        start = given_model or workspace.source_model("source", Path(str(source)).expanduser(), chosen)
        method_name = adaptation(resolve(chosen).method).name
        summaries.append(workspace.adaptation(method_name, start, target, chosen))

    table = _table(points, summaries)
    table.write(workspace.path / "sweep", workspace.reporter)
    plot = plots.plot_sweep(points, [summary["accuracy_after"] for summary in summaries])
    figure_destination.write({_FIGURE_FILE: plots.as_file(plot, ".png")})
    return table


def _grid(vary: Mapping[str, Sequence[Any]], jobs: tuple[Job, ...], methods: Sequence[str]) -> list[Point]:
    """Every combination of the values, each of which is checked."""
    axes = {}
    for name, values in vary.items():
        axes[name] = [
            choose_settings({name: value}, None, *jobs, methods=methods).get(name) for value in values
        ]
    count = math.prod(len(values) for values in axes.values())
    if not axes or not 1 <= count <= MAX_POINTS:
        raise InputError(f"A sweep has from 1 to {MAX_POINTS:,} points.")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _require_effects(keywords: Mapping[str, Any], fixed: Mapping[str, Any], points: list[Point]) -> None:
    """Refuse a keyword that the grid overrides, and a setting that no method in the sweep uses."""
    set_and_varied = points[0].keys() & keywords.keys()
    if set_and_varied:
        raise InputError(f"`{min(set_and_varied)}` is both set and varied.")

    used_somewhere: set[str] = set()
    for point in points:
        used_somewhere.update(without_unused({**fixed, **point}))
    for point in points:
        unused = {name: value for name, value in {**keywords, **point}.items() if name not in used_somewhere}
        check_effects(unused, unused_by_the_method(resolve({**fixed, **point}), unused))


def _folder_with_weights(model: str | Path) -> Path:
    folder = model_folder(model)
    if folder is None or not (folder / WEIGHTS).is_file():
        raise InputError(f"`sweep` takes a folder as --model, with {WEIGHTS} in it, and {model} is not one.")
    return folder


def _table(points: list[Point], summaries: list[dict[str, Any]]) -> Table:
    """A row for each point: its values, and then its run's scores."""
    table = Table("Accuracy on the target (percent)", [*points[0], *_SCORE_COLUMNS])
    for point, summary in zip(points, summaries, strict=True):
        row: list[Cell] = [shown(name, value) for name, value in point.items()]
        row += [[summary[field]] for field in _SCORE_COLUMNS.values()]
        table.rows.append(row)
    return table
