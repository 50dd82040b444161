"""Which method a job runs, and which settings it then takes."""

import inspect
import keyword
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from audoformer.errors import InputError
from audoformer.jobs.own_methods import code_digest, imported
from audoformer.settings import SETTINGS, Job, checked, flag, names_for, resolving, value_type
from audoformer.settings.config_file import read_config
from audoformer.training.methods import ADAPTATIONS
from audoformer.training.methods.base import Adaptation


def settings_read_by(method: type[Adaptation]) -> set[str]:
    """The settings that this method reads and some other method does not."""
    names = {*method._reads, *method.own_settings}
    if not method.needs_pixels:
        names.add("live_banks")
    return names


METHOD_SETTINGS = {
    name for method in ADAPTATIONS.values() for name in settings_read_by(method) if name in SETTINGS
}
"""The general settings that only some methods read."""
_ARGUMENTS = {
    *("model", "data", "out", "config", "overwrite", "resume", "quiet", "source", "target", "help"),
    *("dataset", "root", "methods", "backbones", "seeds", "tasks", "ablations", "vary"),
}


class FoundMethod(str):
    """The value of the `method` setting: the text that a run stores, with the class that it stood for."""

    method: type[Adaptation]
    own_settings: Mapping[str, Any]
    code_digest: str
    """Empty for a built-in method."""


def find_method(given: object) -> FoundMethod:
    """The method that a built-in name, a `module:Class` or a class stands for."""
    if isinstance(given, FoundMethod):
        return given
    if isinstance(given, str) and ":" not in given:
        found = FoundMethod(given.lower())
        found.method = adaptation(given.lower())
        found.code_digest = ""
    else:
        method = _checked_class(imported(given) if isinstance(given, str) else given)
        found = FoundMethod(f"{method.__module__}:{method.__qualname__}")
        found.method = method
        found.code_digest = code_digest(method)
    found.own_settings = found.method.own_settings
    return found


def adaptation(name: str) -> type[Adaptation]:
    """The class that a `method` setting stands for. It imports nothing, so it is safe on a stored name."""
    if isinstance(name, FoundMethod):
        return name.method
    if name not in ADAPTATIONS:
        raise InputError(f"--method must be one of {', '.join(ADAPTATIONS)}, or module:Class; not '{name}'.")
    return ADAPTATIONS[name]


def own_settings_of(
    method: object, config: str | Path | None, among: Iterable[object] = ()
) -> dict[str, Any]:
    """The defaults of the settings that only methods declare: the built-in ones, and any that are named."""
    return _methods_named(method, config, among)[1]


def choose(
    settings: Mapping[str, Any], config: str | Path | None, *jobs: Job, among: Iterable[object] = ()
) -> dict[str, Any]:
    """What the user asked for, checked. The settings of their method, and of those `among`, count too."""
    if "method" not in names_for(*jobs):
        return resolving.choose(settings, config, *jobs)
    method, own = _methods_named(settings.get("method"), config, among)
    chosen = resolving.choose({**settings, "method": method}, config, *jobs, own=own)
    return chosen | {"method": method} if method else chosen


def _methods_named(
    given: object, config: str | Path | None, among: Iterable[object]
) -> tuple[FoundMethod | None, dict[str, Any]]:
    """The method that a keyword or the config file names, and the defaults of all methods' own settings."""
    in_file = {}
    if config is not None:
        in_file = read_config(Path(config).expanduser(), lambda _, value: value)
    method = in_file.get("method") if given is None else given
    found = None if method is None else find_method(method)

    own: dict[str, Any] = {}
    for built_in in ADAPTATIONS.values():
        own |= built_in.own_settings
    for other in among:
        own |= find_method(other).own_settings
    if found:
        own |= found.own_settings
    # A flag may overrule the file's method, whose settings are then still in the file.
    unknown_in_file = in_file.keys() - own.keys() - SETTINGS.keys()
    if unknown_in_file and ":" in str(in_file.get("method")):
        own = {**find_method(in_file["method"]).own_settings, **own}
    return found, {name: value for name, value in own.items() if name not in SETTINGS}


def _checked_class(own: Any) -> type[Adaptation]:
    if not (isinstance(own, type) and issubclass(own, Adaptation)):
        what = own.__name__ if isinstance(own, type) else f"a value of type {type(own).__name__}"
        raise InputError(f"--method takes a name, or a subclass of audoformer.Adaptation; not {what}.")
    lacking = [name for name in ("name", "title") if not isinstance(getattr(own, name, None), str)]
    lacking += sorted(own.__abstractmethods__)
    if lacking:
        raise InputError(f"The method {own.__name__} needs {' and '.join(f'`{name}`' for name in lacking)}.")
    try:
        inspect.signature(own).bind()
    except TypeError:
        raise InputError(
            f"The method {own.__name__} is built with no arguments: give it `own_settings` instead."
        ) from None
    for name, default in own.own_settings.items():
        if problem := _problem_with(name, default):
            raise InputError(f"The method {own.__name__} cannot have the setting '{name}': {problem}.")
    return own


def _problem_with(name: str, default: object) -> str | None:
    """Why a method cannot have a setting of its own with this name and default."""
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name) or keyword.iskeyword(name):
        return "a name is in lower case, such as `top_k`, and is no keyword of Python"
    if type(default) not in (bool, int, float, str):
        return f"its default gives its type, so it must be a bool, int, float or str, not {default!r}"
    # A number that only some methods read, such as `alpha`, is free for another method to read.
    shared = name in METHOD_SETTINGS and value_type(name) in (int, float)
    if name in _ARGUMENTS or (name in SETTINGS and not shared):
        return f"{flag(name)} already means something else"
    if shared:
        checked(name, default)
    return None
