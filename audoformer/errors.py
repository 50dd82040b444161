"""The two failures that reach a user as a message, not as a traceback."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class InputError(ValueError):
    """The data, the model or a setting is wrong. The command line exits with status 2."""


class TrainingError(RuntimeError):
    """The input was accepted but the job could not finish. The command line exits with status 1."""


@contextmanager
def naming(what: object) -> Iterator[None]:
    """Put the file or the flag that an `InputError` is about before its message."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{what}: {error}") from error


def some_of(names: Sequence[str], most: int = 8) -> str:
    """Join names for a message, cutting a long list short."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def first_line(error: BaseException) -> str:
    """Another library's message, short enough to quote."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
