"""The commands as Python functions.

Keywords beyond the named ones are settings, such as `epochs=3`; docs/usage.md lists them. Wrong input raises
`InputError`, and a run that cannot finish raises `TrainingError`.
"""

from audoformer.jobs.monitor import monitor
from audoformer.jobs.predict import evaluate, export, load, predict
from audoformer.jobs.reviewing import check, report, review
from audoformer.jobs.training import RunSummary, adapt, demo, run, train_source

__all__ = [
    "RunSummary",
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
