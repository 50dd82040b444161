"""The commands for the paper's experiments. Each imports its work late, so that --help needs no torch."""

from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from audoformer.cli import tables
from audoformer.cli.help_page import Command
from audoformer.cli.options import (
    MODELS_DEFAULTS,
    ConfigOption,
    LabelledDataOption,
    ReplaceEditedOption,
    data_option,
    path_option,
    with_settings,
)
from audoformer.errors import InputError

app = typer.Typer()
_SECTION = "Experiments"

_OutFolderOption = Annotated[
    Path, path_option("DIR", "Where runs and tables go. Finished runs in it are reused.")
]


def _list_option(text: str) -> Any:
    """An option whose values are separated by commas."""
    return typer.Option(metavar="A,B", help=text)


def _split(values: str) -> list[Any]:
    return [value.strip() for value in values.split(",") if value.strip()]


def _axes(texts: list[str]) -> dict[str, list[Any]]:
    """The settings and their values, from each `--vary NAME=A,B`. Values are read as in a config file."""
    axes: dict[str, list[Any]] = {}
    for text in texts:
        name, _, listed = text.partition("=")
        try:
            values = [yaml.safe_load(value) for value in _split(listed)]
        except yaml.YAMLError:
            values = []
        if not values:
            raise InputError(f"--vary takes a setting and its values, such as alpha=0,0.3; not '{text}'.")
        setting = name.strip(" -").replace("-", "_")
        axes.setdefault(setting, []).extend(values)
    return axes


@app.command(cls=Command, rich_help_panel=_SECTION)
@with_settings("source", "adapt", without=("backbone", "method", "seed", "adm", "classes"))
def reproduce(
    dataset: Annotated[str, typer.Argument(metavar="DATASET", help="office31, office-home or visda-c.")],
    root: Annotated[Path, path_option("DIR", "The folder that holds the data set's domains.")],
    out: _OutFolderOption,
    methods: Annotated[str, _list_option("Any that --method takes on `adapt`.")] = "gsfda,shot++,audoformer",
    backbones: Annotated[str, _list_option("vit-b, deit-b, or anything that --backbone takes.")] = "vit-b",
    seeds: Annotated[str, _list_option("One run for each.")] = "0",
    tasks: Annotated[str, _list_option("Such as A-W. By default, all.")] = "",
    ablations: Annotated[bool, typer.Option("--ablations", help="Also run Tables 4 and 5.")] = False,
    config: ConfigOption = None,
    **settings: Any,
) -> None:
    """Run a data set's tasks, and write the paper's tables with its figures beside ours."""
    from audoformer.experiments.reproduce import reproduce

    results = reproduce(
        dataset,
        root,
        out,
        methods=_split(methods),
        backbones=_split(backbones),
        seeds=_split(seeds),
        tasks=_split(tasks),
        ablations=ablations,
        config=config,
        **settings,
    )
    tables.print_experiment(results.values(), out)


@app.command(cls=Command, rich_help_panel=_SECTION)
@with_settings("source", "adapt")
def sweep(
    target: LabelledDataOption,
    out: _OutFolderOption,
    model: Annotated[Path | None, path_option("RUN", "The model to adapt.")] = None,
    source: Annotated[Path | None, path_option("DATA", "Or labelled images to train the models on.")] = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=A,B",
            help="A setting and its values; repeat for a grid. By default, alpha and beta.",
        ),
    ] = None,
    config: ConfigOption = None,
    **settings: Any,
) -> None:
    """Adapt at every point of a grid of settings, and draw the accuracy."""
    from audoformer.experiments.sweep import FIGURE_6, sweep

    axes = _axes(vary) if vary else FIGURE_6
    table = sweep(target, out, axes, model=model, source=source, config=config, **settings)
    tables.print_experiment([table], out)


@app.command(cls=Command, rich_help_panel=_SECTION)
@with_settings("predict", defaults=MODELS_DEFAULTS)
def figure(
    kind: Annotated[str, typer.Argument(metavar="KIND", help="grad-cam, tsne or attention.")],
    model: Annotated[list[Path], path_option("RUN", "A run; repeat it to compare runs side by side.")],
    data: Annotated[Path, data_option("Images: a folder, a list or a CSV. Labels are not needed.")],
    out: Annotated[Path, path_option("FILE", "The .png, .pdf or .svg file to write.")],
    source: Annotated[Path | None, path_option("DATA", "Source images, for tsne to show too.")] = None,
    count: Annotated[
        int | None,
        typer.Option(metavar="N", help="Images to show: 4 for grad-cam, 3 for attention, 3,000 for tsne."),
    ] = None,
    overwrite: ReplaceEditedOption = False,
    **settings: Any,
) -> None:
    """Draw where models look, or how their features lie."""
    from audoformer.experiments.figures import figure

    figure(kind, model, data, out, source=source, count=count, overwrite=overwrite, **settings)
    print(f"Wrote {out}")
