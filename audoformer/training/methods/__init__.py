"""What the training loop trains towards: the source stage, and the adaptation methods."""

from audoformer.training.methods.choosing import (
    ADAPTATIONS,
    adaptation,
    choose,
    find_method,
    own_settings_of,
    refuse_ignored,
    without_ignored,
)

__all__ = [
    "ADAPTATIONS",
    "adaptation",
    "choose",
    "find_method",
    "own_settings_of",
    "refuse_ignored",
    "without_ignored",
]
