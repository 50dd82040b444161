"""The commands `report`, `review` and `check`."""

import json
import signal
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import audoformer
from audoformer.cli import tables
from audoformer.cli.help_page import Command
from audoformer.runtime.launch import STOPPING_SIGNALS

app = typer.Typer()


@app.command(cls=Command)
def report(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The --out folder of a finished run.")],
) -> None:
    """Write RUN/report.html, one page that shows what the run changed."""
    tables.say(f"Report: {audoformer.report(run)}")


@app.command(cls=Command)
def review(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The --out folder of a finished adaptation.")],
    port: Annotated[
        int, typer.Option(metavar="N", help="Where to listen on 127.0.0.1; 0 takes a free one.")
    ] = 0,
    browser: Annotated[bool, typer.Option(help="Open the page in the default browser.")] = True,
) -> None:
    """Label images in a local page: first to see whether adaptation helped, then to teach the model."""
    # Ctrl-C is the usual way to end a review, so it must not count as a failure.
    for number in STOPPING_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    audoformer.review(run, port=port, browser=browser)


@app.command(cls=Command)
def check(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The --out folder of a finished adaptation.")],
    more: Annotated[int, typer.Option(metavar="N", help="First add this many images to review.csv.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say whether adaptation helped, from the labels in RUN/review.csv."""
    result = audoformer.check(run, more=more)
    if as_json:
        tables.say(json.dumps(asdict(result)))
        return
    tables.say(str(result))
    if result.labels_needed and result.labelled and not more:
        tables.say(f"If review.csv has no empty rows left, --more {result.labels_needed} adds them.")
