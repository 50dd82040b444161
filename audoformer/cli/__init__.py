"""The `audoformer-train` command."""

import os
import sys

from audoformer.cli import experiments
from audoformer.cli.commands import app
from audoformer.errors import InputError, TrainingError

app.add_typer(experiments.app)


def main(arguments: list[str] | None = None) -> None:
    # Huge pages spare a CPU run the page faults of its large, short-lived activations.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        app(arguments, prog_name="audoformer-train")
    except (InputError, TrainingError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
