"""What the training loop trains towards: the source stage, and the adaptation methods."""

import importlib
import pkgutil
from collections.abc import Collection, Mapping
from typing import Any

from audoformer.errors import InputError
from audoformer.methods.shared.base import Adaptation
from audoformer.settings import Settings, flag, resolve

# Found by looking, so that a new method is one new file.
ADAPTATIONS: dict[str, type[Adaptation]] = {
    method.name: method
    for module in pkgutil.iter_modules(__path__)
    for method in vars(importlib.import_module(f"{__name__}.{module.name}")).values()
    if isinstance(method, type) and issubclass(method, Adaptation) and "name" in vars(method)
}


def adaptation(name: str) -> type[Adaptation]:
    if name not in ADAPTATIONS:
        raise InputError(f"--method must be one of {', '.join(ADAPTATIONS)}, not '{name}'.")
    return ADAPTATIONS[name]


def _ignored_by(settings: Settings) -> set[str]:
    """The settings that other methods read and the chosen one does not."""
    everyones = {setting for method in ADAPTATIONS.values() for setting in method.reads}
    return everyones - set(adaptation(settings.method).reads)


def without_ignored(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """`chosen`, less the settings that it leaves without effect."""
    settings = resolve(chosen)
    ignored = _ignored_by(settings) | _idle(settings)
    return {setting: value for setting, value in chosen.items() if setting not in ignored}


def refuse_ignored(settings: Settings, names: Collection[str]) -> None:
    if ignored := sorted(_ignored_by(settings).intersection(names)):
        raise InputError(f"{flag(ignored[0])} has no effect on --method {settings.method}.")
    if idle := sorted(_idle(settings).intersection(names)):
        raise InputError(f"{flag(idle[0])} has no effect without --pseudo-labels centroids.")


def _idle(settings: Settings) -> set[str]:
    return set() if settings.pseudo_labels == "centroids" else {"temperature"}
