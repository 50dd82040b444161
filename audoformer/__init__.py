"""Source-free domain adaptation for image classifiers.

The commands are functions here. Keywords beyond the named ones are settings, such as `epochs=3`. Wrong input
raises `InputError`, and a run that cannot finish raises `TrainingError`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from audoformer.errors import InputError, TrainingError

if TYPE_CHECKING:
    from audoformer.core.adapter import Adapter
    from audoformer.jobs.adapt import adapt
    from audoformer.jobs.both_stages import demo, run
    from audoformer.jobs.monitor import monitor
    from audoformer.jobs.predict import evaluate, export, load, predict
    from audoformer.jobs.reviewing import check, report, review
    from audoformer.jobs.source import train_source
    from audoformer.training.methods.base import Adaptation

# torch and timm take seconds to import, and `--help` needs neither. So a name is imported when it is used.
_MODULES = {
    "Adaptation": "training.methods.base",
    "Adapter": "core.adapter",
    "adapt": "jobs.adapt",
    "check": "jobs.reviewing",
    "demo": "jobs.both_stages",
    "evaluate": "jobs.predict",
    "export": "jobs.predict",
    "load": "jobs.predict",
    "monitor": "jobs.monitor",
    "predict": "jobs.predict",
    "report": "jobs.reviewing",
    "review": "jobs.reviewing",
    "run": "jobs.both_stages",
    "train_source": "jobs.source",
}

__all__ = [
    "Adaptation",
    "Adapter",
    "InputError",
    "TrainingError",
    "adapt",
    "check",
    "demo",
    "evaluate",
    "export",
    "load",
    "monitor",
    "predict",
    "report",
    "review",
    "run",
    "train_source",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'audoformer' has no attribute '{name}'")
    return getattr(importlib.import_module(f"audoformer.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
