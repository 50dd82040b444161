"""Source-free domain adaptation for image classifiers."""

from typing import TYPE_CHECKING, Any

from audoformer.errors import InputError, TrainingError

if TYPE_CHECKING:
    from audoformer.core.adapter import Adapter
    from audoformer.jobs import (
        adapt,
        check,
        demo,
        evaluate,
        export,
        load,
        report,
        review,
        run,
        train_source,
    )
    from audoformer.jobs.monitor import monitor
    from audoformer.jobs.predict import predict
    from audoformer.training.methods.base import Adaptation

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
    # torch and timm take seconds to import, and `--help` needs neither.
    if name == "Adapter":
        from audoformer.core.adapter import Adapter

        return Adapter
    if name == "Adaptation":
        from audoformer.training.methods.base import Adaptation

        return Adaptation
    if name in __all__:
        from audoformer import jobs

        return getattr(jobs, name)
    raise AttributeError(f"module 'audoformer' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
