"""What the trainer trains towards: the source stage, and the adaptation methods."""

import importlib
import pkgutil

from audoformer.training.methods.base import Adaptation


def _built_in_adaptations() -> dict[str, type[Adaptation]]:
    """They are found by looking through this folder, so that a new method is one new file."""
    found = {}
    for module in pkgutil.iter_modules(__path__):
        for value in vars(importlib.import_module(f"{__name__}.{module.name}")).values():
            if isinstance(value, type) and issubclass(value, Adaptation) and "name" in vars(value):
                found[value.name] = value
    return found


ADAPTATIONS = _built_in_adaptations()
