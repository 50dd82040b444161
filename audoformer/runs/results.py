"""What a stage found: its summary."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Summary:
    """What a stage did, as in its `summary.json`. Accuracies are percentages, and None without labels."""

    stage: str
    images: int
    scored_images: int
    accuracy_before: float | None
    accuracy_after: float | None
    mean_class_accuracy_before: float | None
    mean_class_accuracy_after: float | None
    class_accuracy_before: dict[str, float] | None
    class_accuracy_after: dict[str, float] | None
    changed_predictions: int
    """An estimate, if `compared_images` is under `images`."""
    health: dict[str, Any] | None
    seconds: float
    resumed_from_step: int
    device: str
    processes: int
    backends: dict[str, Any]
    warnings: list[str]
    inputs: dict[str, Any]
    kept: str | None = None
    """Which model an adaptation hands back: "original", "head", "renormalised" or "fine-tuned"."""
    holdout_agreement: float | None = None
    """The percent of the images to which the model, fitted without them, gives the run's final label."""
    estimated_accuracy: float | None = None
    """The percent of later images like these that the returned model is expected to get right."""
    compared_images: int | None = None
    """How many images the original model classified too. A repair on a large target may spare it the rest."""
