"""The main commands. Each one calls a function of the package and prints its result."""

import json
import sys
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

import audoformer
from audoformer.cli import tables
from audoformer.cli.help_page import Command, Group
from audoformer.cli.options import (
    MODELS_DEFAULTS,
    USUAL_SETTINGS,
    ConfigOption,
    ImagesOption,
    LabelledDataOption,
    ModelOption,
    OutOption,
    OverwriteOption,
    RepeatedImagesOption,
    RepeatedLabelledDataOption,
    ReplaceEditedOption,
    ResumeOption,
    path_option,
    with_settings,
)
from audoformer.runtime.launch import in_every_process
from audoformer.settings import DEMO

app = typer.Typer(
    cls=Group,
    help="Adapt an image classifier to your own images, without their labels or its training data.",
    epilog="Start with `audoformer-train demo`. Exit status: 0 done, 2 wrong input, 1 anything else.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(version("audoformer"))
        raise typer.Exit


@app.callback()
def _program_options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass  # Typer takes the options that come before a command from this signature


@app.command(cls=Command)
@with_settings("source", "adapt", defaults=DEMO, without=("classes",))
def demo(
    out: Annotated[Path, typer.Option(metavar="RUN", help="The folder to write.")] = Path("runs/demo"),
    config: ConfigOption = None,
    overwrite: OverwriteOption = False,
    resume: ResumeOption = False,
    **settings: Any,
) -> None:
    """Adapt from printed to handwritten digits. Needs no data set and no GPU."""
    result = audoformer.demo(out, config=config, overwrite=overwrite, resume=resume, **settings)
    tables.print_run(result, out)
    tables.say(f"Report: {out / 'report.html'}")


@app.command(cls=Command)
@with_settings("source", "adapt", first=("backbone", "source_epochs", *USUAL_SETTINGS), without=("classes",))
def run(
    source: LabelledDataOption,
    target: ImagesOption,
    out: OutOption,
    config: ConfigOption = None,
    overwrite: OverwriteOption = False,
    resume: ResumeOption = False,
    **settings: Any,
) -> None:
    """Train on the source, then adapt to the target. Writes RUN/source and RUN/adapted."""
    result = audoformer.run(
        source, target, out, config=config, overwrite=overwrite, resume=resume, **settings
    )
    tables.print_run(result, out)


@app.command(cls=Command)
@with_settings("source", first=("backbone", "source_epochs", "train_blocks", "device"))
def source(
    data: RepeatedLabelledDataOption,
    out: OutOption,
    config: ConfigOption = None,
    overwrite: OverwriteOption = False,
    resume: ResumeOption = False,
    **settings: Any,
) -> None:
    """Train a source model on labelled images."""
    summary = audoformer.train_source(
        data, out, config=config, overwrite=overwrite, resume=resume, **settings
    )
    tables.print_stage(summary, out)


@app.command(cls=Command)
@with_settings("adapt", first=USUAL_SETTINGS, defaults=MODELS_DEFAULTS)
def adapt(
    model: ModelOption,
    data: RepeatedImagesOption,
    out: OutOption,
    config: ConfigOption = None,
    overwrite: OverwriteOption = False,
    resume: ResumeOption = False,
    **settings: Any,
) -> None:
    """Adapt a model to your images. Labels that come with --data only score the result."""
    summary = audoformer.adapt(
        model, data, out, config=config, overwrite=overwrite, resume=resume, **settings
    )
    tables.print_stage(summary, out)


@app.command(cls=Command)
@with_settings("predict", defaults=MODELS_DEFAULTS)
@in_every_process()
def evaluate(
    model: ModelOption,
    data: RepeatedLabelledDataOption,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    **settings: Any,
) -> None:
    """Measure a model's accuracy on labelled images."""
    scores = audoformer.evaluate(model, data, **settings)
    if as_json:
        tables.say(json.dumps(asdict(scores)))
    else:
        tables.print_scores(scores)


@app.command(cls=Command)
@with_settings("predict", defaults=MODELS_DEFAULTS)
@in_every_process()
def predict(
    model: ModelOption,
    data: RepeatedImagesOption,
    out: Annotated[Path, path_option("FILE.csv", "The file to write.")],
    top_k: Annotated[int | None, typer.Option(metavar="N", help="Also give the N likeliest classes.")] = None,
    overwrite: ReplaceEditedOption = False,
    **settings: Any,
) -> None:
    """Write a class and a confidence for every image."""
    rows = audoformer.predict(model, data, out, top_k=top_k, overwrite=overwrite, **settings)
    tables.say(f"Wrote {len(rows):,} predictions to {out}")


@app.command(cls=Command)
@with_settings("monitor")
@in_every_process()
def monitor(
    model: Annotated[Path, path_option("RUN", "The --out folder of a finished run.")],
    data: RepeatedImagesOption,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    fail_on_drift: Annotated[
        bool, typer.Option("--fail-on-drift", help="Exit with status 3 on drift, for a scheduled job.")
    ] = False,
    **settings: Any,
) -> None:
    """Say whether new images still look like those of a run."""
    result = audoformer.monitor(model, data, **settings)
    if as_json:
        tables.say(json.dumps(asdict(result)))
    else:
        tables.print_drift(result)
    if fail_on_drift and result.drift:
        raise typer.Exit(3)


@app.command(cls=Command)
@with_settings("open", defaults=MODELS_DEFAULTS)
def export(
    model: ModelOption,
    out: Annotated[
        Path,
        path_option(
            "FILE|DIR", "An .onnx file, a .pth state dict, or a folder in the model's original form."
        ),
    ],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier export.")] = False,
    **settings: Any,
) -> None:
    """Write a model as ONNX, or back in the form that it came in."""
    audoformer.export(model, out, overwrite=overwrite, **settings)
    tables.say(f"Wrote {out}")


@app.command(cls=Command)
def doctor(
    device: Annotated[str, typer.Option(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")] = "auto",
) -> None:
    """Say which back ends will run on this machine, and why the others will not."""
    print("Running a small case on each back end...", file=sys.stderr)
    from audoformer.cli.doctor import diagnose  # it imports torch, which --help does without

    tables.print_diagnosis(diagnose(device))
