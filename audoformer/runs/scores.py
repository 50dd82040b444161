"""Accuracy, for the images that have a label."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from torch import Tensor


@dataclass(frozen=True)
class Scores:
    """Accuracies are percentages. The mean is over the classes that occur."""

    accuracy: float
    mean_class_accuracy: float
    labelled_images: int
    class_accuracy: dict[str, float]


def score(predicted: Tensor, labels: Tensor, classes: Sequence[str]) -> Scores | None:
    """None if no label is known. A negative label is an unknown one."""
    known = labels >= 0
    if not known.any():
        return None
    truth, right = labels[known], (predicted == labels)[known].double()
    counts = zip(classes, truth.bincount(right).tolist(), truth.bincount().tolist(), strict=False)
    by_class = {name: 100 * hits / size for name, hits, size in counts if size}
    return Scores(100 * right.mean().item(), fmean(by_class.values()), len(truth), by_class)
