"""The `audoformer-train` command."""

import re
import signal
import sys

from audoformer.cli import experiments, reviewing
from audoformer.cli.allocator import collect_garbage_rarely, spare_page_faults
from audoformer.cli.commands import app
from audoformer.cli.method_flags import with_method_flags
from audoformer.errors import InputError, TrainingError
from audoformer.reporting import printable
from audoformer.runtime.launch import STOPPING_SIGNALS

app.add_typer(reviewing.app)
app.add_typer(experiments.app)

_RESUMABLE_COMMANDS = ("demo", "run", "source", "adapt")


class _Stopped(BaseException):
    """Raised by a signal that stops the command. Typer would swallow a KeyboardInterrupt."""


def _stop(*_: object) -> None:
    raise _Stopped


def _with_channels_joined(arguments: list[str]) -> list[str]:
    """Turn `--mean 0.5 0.5 0.5`, as timm's scripts take it, into `--mean 0.5,0.5,0.5`. Likewise `--std`.

    Typer has no option with a varying number of values.
    """
    joined: list[str] = []
    for word in arguments:
        follows_a_value = len(joined) >= 2 and joined[-2] in ("--mean", "--std")
        if follows_a_value and re.fullmatch(r"[\d.,]+", word):
            joined[-1] += f",{word}"
        else:
            joined.append(word)
    return joined


def main(arguments: list[str] | None = None) -> None:
    """Run a command line, by default the process's own, and exit with its status."""
    spare_page_faults()
    if arguments is None:
        collect_garbage_rarely()
        arguments = sys.argv[1:]
    arguments = _with_channels_joined(arguments)
    former_handlers = {number: signal.signal(number, _stop) for number in STOPPING_SIGNALS}
    try:
        program = with_method_flags(app, arguments)
        program(arguments, prog_name="audoformer-train")
    except (InputError, TrainingError, OSError) as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except _Stopped:
        if arguments and arguments[0] in _RESUMABLE_COMMANDS:
            sys.exit("Stopped. The same command with --resume goes on from the last checkpoint.")
        sys.exit("Stopped.")
    finally:
        for number, handler in former_handlers.items():
            signal.signal(number, handler)
