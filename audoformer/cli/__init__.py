"""The `audoformer-train` command."""

import sys

from audoformer.cli.commands import app
from audoformer.errors import InputError, TrainingError


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="audoformer-train")
    except (InputError, TrainingError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
