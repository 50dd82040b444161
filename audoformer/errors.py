"""The two failures that reach a user as a message, not as a traceback."""

from collections.abc import Sequence


class InputError(ValueError):
    """The data, the model or a setting is wrong. The command line exits with status 2."""


class TrainingError(RuntimeError):
    """The input was accepted but the job could not finish. The command line exits with status 1."""


def some_of(names: Sequence[str], most: int = 8) -> str:
    """Join names for a message, cutting a long list short."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def first_line(error: BaseException) -> str:
    """Another library's message, short enough to quote."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
