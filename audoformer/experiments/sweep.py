"""Accuracy over a grid of settings, such as the paper's Figure 6 for alpha and beta."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from audoformer.core.caller_state import default_torch_state
from audoformer.data.checking import ReadOptions
from audoformer.data.image_set import open_images
from audoformer.errors import InputError
from audoformer.experiments.tables import Table
from audoformer.experiments.workspace import Workspace, read_scores
from audoformer.jobs.choosing import adaptation, choose, find_method
from audoformer.jobs.unused_settings import unused_by_the_method, without_unused
from audoformer.reports import plots
from audoformer.runs.destination import Destination
from audoformer.runs.inputs import input_files
from audoformer.runs.opening import model_folder, open_model
from audoformer.runs.storage import WEIGHTS
from audoformer.settings import Job, given, resolve, shown
from audoformer.settings.effects import check_effects

MAX_POINTS = 1000
FIGURE_6 = {"alpha": (0.0, 0.1, 0.3, 0.5, 1.0), "beta": (0.0, 0.05, 0.1, 0.2, 0.5)}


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
    fixed = choose(settings, config, *jobs, among=methods)
    points = _grid(vary, jobs, methods or [resolve(fixed).method])
    if both := sorted(points[0].keys() & given(settings).keys()):
        raise InputError(f"`{both[0]}` is both set and varied.")
    # A setting has to matter to one of the methods, not to each.
    read = {name for point in points for name in without_unused(fixed | point)}
    for point in points:
        unread = {name: value for name, value in (given(settings) | point).items() if name not in read}
        check_effects(unread, unused_by_the_method(resolve(fixed | point), unread))

    workspace, target = Workspace(out, quiet), Path(target).expanduser()
    inputs = [file for point in points for file in input_files(fixed | point, target, source, config)]
    workspace.require_tables(["sweep"], inputs)
    picture = Destination(workspace.path, plots.FIGURE, inputs, workspace.reporter)
    picture.require(["sweep.png"])
    table = Table("Accuracy on the target (percent)", [*points[0], "before", "after", "mean class, after"])
    accuracies: list[float] = []
    for point in points:
        chosen = fixed | point
        start = (
            workspace.source("source", Path(source).expanduser(), chosen) if source else model_folder(model)
        )
        if start is None or not (start / WEIGHTS).is_file():
            raise InputError(
                f"`sweep` takes a folder as --model, with {WEIGHTS} in it, and {model} is not one."
            )
        if not accuracies:
            classes, resolved = open_model(start, chosen)[0].classes, resolve(chosen)
            options = ReadOptions(label_column=resolved.label_column)
            open_images(target, classes, resolved.skip_bad, workspace.reporter, "required", options)
        summary = read_scores(
            workspace.adapted(adaptation(resolve(chosen).method).name, start, target, chosen)
        )
        figures = [
            [summary[name]] for name in ("accuracy_before", "accuracy_after", "mean_class_accuracy_after")
        ]
        table.rows.append([*map(shown, point, point.values()), *figures])
        accuracies.append(summary["accuracy_after"])
    table.write(workspace.path / "sweep", workspace.reporter)
    picture.write({"sweep.png": plots.as_file(plots.plot_sweep(points, accuracies), ".png")})
    return table


def _grid(
    vary: Mapping[str, Sequence[Any]], jobs: tuple[Job, ...], methods: Sequence[str]
) -> list[dict[str, Any]]:
    axes = {
        name: [choose({name: value}, None, *jobs, among=methods).get(name) for value in values]
        for name, values in vary.items()
    }
    points = list(itertools.islice(itertools.product(*axes.values()), MAX_POINTS + 1))
    if not axes or not 0 < len(points) <= MAX_POINTS:
        raise InputError(f"A sweep has from 1 to {MAX_POINTS:,} points.")
    return [dict(zip(axes, values, strict=True)) for values in points]
