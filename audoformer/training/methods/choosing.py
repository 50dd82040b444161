"""Which method a job runs, and which settings it then takes."""

import importlib
import inspect
import keyword
import pkgutil
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from audoformer import settings as plain
from audoformer.errors import InputError
from audoformer.settings import SETTINGS, Job, Settings, checked, flag, resolve, value_type
from audoformer.settings.config_file import read_config
from audoformer.training.methods.base import Adaptation
from audoformer.training.methods.finding import code_digest, imported

# Found by looking, so that a new method is one new file.
ADAPTATIONS: dict[str, type[Adaptation]] = {
    method.name: method
    for module in pkgutil.iter_modules([str(Path(__file__).parent)])
    if module.name != "choosing"
    for method in vars(importlib.import_module(f"{__package__}.{module.name}")).values()
    if isinstance(method, type) and issubclass(method, Adaptation) and "name" in vars(method)
}


def _read_by(method: type[Adaptation]) -> set[str]:
    return {*method._reads, *method.own_settings, *["live_banks"] * (not method.needs_pixels)}


_METHOD_SETTINGS = {name for method in ADAPTATIONS.values() for name in _read_by(method) if name in SETTINGS}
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
    """From a built-in name, `module:Class` or the class."""
    if isinstance(given, FoundMethod):
        return given
    if isinstance(given, str) and ":" not in given:
        text, digest = given.lower(), ""
        method = adaptation(text)
    else:
        own = _checked_class(imported(given) if isinstance(given, str) else given)
        text, method, digest = f"{own.__module__}:{own.__qualname__}", own, code_digest(own)
    found = FoundMethod(text)
    found.method, found.own_settings, found.code_digest = method, method.own_settings, digest
    return found


def adaptation(name: str) -> type[Adaptation]:
    """Imports nothing, so it is safe on a stored name."""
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
    """As `settings.choose`, with the method found and its own settings known, and those of any `among`."""
    if "method" not in plain.names_for(*jobs):
        return plain.choose(settings, config, *jobs)
    method, own = _methods_named(settings.get("method"), config, among)
    chosen = plain.choose({**settings, "method": method}, config, *jobs, own=own)
    return chosen | {"method": method} if method else chosen


def without_ignored(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """`chosen`, less the settings that it leaves without effect."""
    settings = resolve(chosen)
    ignored = _ignored_by(settings, chosen) | _idle(settings)
    return {setting: value for setting, value in chosen.items() if setting not in ignored}


def refuse_ignored(settings: Settings, names: Collection[str]) -> None:
    if ignored := sorted(_ignored_by(settings, names)):
        raise InputError(f"{flag(ignored[0])} has no effect on --method {settings.method}.")
    if idle := sorted(_idle(settings).intersection(names)):
        raise InputError(f"{flag(idle[0])} has no effect without --pseudo-labels centroids.")


def _ignored_by(settings: Settings, names: Collection[str]) -> set[str]:
    """Those of the `names` that other methods read and the chosen one does not."""
    someones = {name for name in names if name in _METHOD_SETTINGS or name not in SETTINGS}
    return someones - _read_by(adaptation(settings.method))


def _idle(settings: Settings) -> set[str]:
    idle = set() if settings.pseudo_labels == "centroids" else {"temperature"}
    return idle - settings.own.keys()


def _methods_named(
    given: object, config: str | Path | None, among: Iterable[object]
) -> tuple[FoundMethod | None, dict[str, Any]]:
    own = {name: value for method in ADAPTATIONS.values() for name, value in method.own_settings.items()}
    in_file = read_config(Path(config).expanduser(), lambda _, value: value) if config is not None else {}
    method = in_file.get("method") if given is None else given
    found = None if method is None else find_method(method)
    for other in [*among, *([found] if found else [])]:
        own |= find_method(other).own_settings
    # A flag may overrule the file's method, whose settings are then still in the file.
    if in_file.keys() - own.keys() - SETTINGS.keys() and ":" in str(in_file.get("method")):
        own = {**find_method(in_file["method"]).own_settings, **own}
    return found, {name: value for name, value in own.items() if name not in SETTINGS}


def _checked_class(own: Any) -> type[Adaptation]:
    if not (isinstance(own, type) and issubclass(own, Adaptation)):
        what = own.__name__ if isinstance(own, type) else f"a value of type {type(own).__name__}"
        raise InputError(f"--method takes a name, or a subclass of audoformer.Adaptation; not {what}.")
    lacking = [name for name in ("name", "title") if not isinstance(getattr(own, name, None), str)]
    if lacking := lacking + sorted(own.__abstractmethods__):
        raise InputError(f"The method {own.__name__} needs {' and '.join(f'`{name}`' for name in lacking)}.")
    try:
        inspect.signature(own).bind()
    except TypeError:
        raise InputError(
            f"The method {own.__name__} is built with no arguments: give it `own_settings` instead."
        ) from None
    for name, default in own.own_settings.items():
        if problem := _unfit(name, default):
            raise InputError(f"The method {own.__name__} cannot have the setting '{name}': {problem}.")
    return own


def _unfit(name: str, default: object) -> str | None:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name) or keyword.iskeyword(name):
        return "a name is in lower case, such as `top_k`, and is no keyword of Python"
    if type(default) not in (bool, int, float, str):
        return f"its default gives its type, so it must be a bool, int, float or str, not {default!r}"
    # A number that only some methods read, such as `alpha`, is free for another method to read.
    shared = name in _METHOD_SETTINGS and value_type(name) in (int, float)
    if name in _ARGUMENTS or (name in SETTINGS and not shared):
        return f"{flag(name)} already means something else"
    if shared:
        checked(name, default)
    return None
