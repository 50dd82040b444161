"""The one check for a setting that was given but has no effect."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from audoformer.errors import InputError
from audoformer.settings.definitions import flag


class NoEffect(NamedTuple):
    """Settings that have no effect, for one cause."""

    names: Collection[str]
    cause: str
    """The words that end the sentence "--flag has no effect ..."."""
    is_refused: bool = False
    """Otherwise it is only a warning, since scripts give one set of flags to many runs."""


def check_effects(values: Mapping[str, Any], rules: Iterable[NoEffect]) -> list[str]:
    """Refuse the `values` that a rule refuses, and return a warning for each cause of the others.

    A setting is named under the first rule that has it. A value that turns something off promises nothing, so
    it gets no warning.
    """
    warnings = []
    unexplained = list(values)
    for rule in rules:
        names = [name for name in unexplained if name in rule.names]
        unexplained = [name for name in unexplained if name not in rule.names]
        if names and rule.is_refused:
            raise InputError(f"{flag(min(names))} has no effect {rule.cause}.")
        flags = [flag(name) for name in names if values[name]]
        if flags:
            warnings.append(
                f"{', '.join(flags)} {'has' if len(flags) == 1 else 'have'} no effect {rule.cause}."
            )
    return warnings


def names_in(rules: Iterable[NoEffect]) -> set[str]:
    return {name for rule in rules for name in rule.names}
