"""The `audoformer-train` command."""

import re
import signal
import sys

from audoformer.cli import experiments, reviewing
from audoformer.cli.allocator import spare_collections, spare_page_faults
from audoformer.cli.commands import app
from audoformer.cli.own_flags import with_own_flags
from audoformer.errors import InputError, TrainingError
from audoformer.reporting import printable
from audoformer.runtime.launch import STOPPING_SIGNALS

app.add_typer(reviewing.app)
app.add_typer(experiments.app)


class _Stopped(BaseException):
    """Not a KeyboardInterrupt, which typer would swallow."""


def _stop(*_: object) -> None:
    raise _Stopped


def _with_channels_joined(arguments: list[str]) -> list[str]:
    """timm's scripts take `--mean 0.5 0.5 0.5`, and typer has no option with a varying number of values."""
    joined: list[str] = []
    for word in arguments:
        if joined[-2:-1] in (["--mean"], ["--std"]) and re.fullmatch(r"[\d.,]+", word):
            joined[-1] += f",{word}"
        else:
            joined.append(word)
    return joined


def main(arguments: list[str] | None = None) -> None:
    spare_page_faults()
    if arguments is None:
        spare_collections()
    handlers = {number: signal.signal(number, _stop) for number in STOPPING_SIGNALS}
    try:
        words = _with_channels_joined(sys.argv[1:] if arguments is None else arguments)
        with_own_flags(app, words)(words, prog_name="audoformer-train")
    except (InputError, TrainingError, OSError) as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except _Stopped:
        resumable = (sys.argv[1:] if arguments is None else arguments)[0] in (
            "demo",
            "run",
            "source",
            "adapt",
        )
        sys.exit(
            "Stopped." + (" The same command with --resume goes on from the last checkpoint." * resumable)
        )
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
