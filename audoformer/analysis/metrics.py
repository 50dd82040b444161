"""Accuracy, for the images that have a label."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Scores:
    """Accuracies are percentages. The mean is over the classes that occur."""

    accuracy: float
    mean_class_accuracy: float
    labelled_images: int


def score(predicted: Tensor, labels: Tensor) -> Scores | None:
    """None if no label is known. A negative label is an unknown one."""
    known = labels >= 0
    if not known.any():
        return None
    truth, right = labels[known], (predicted == labels)[known].double()
    sizes = truth.bincount()
    by_class = truth.bincount(right)[sizes > 0] / sizes[sizes > 0]
    return Scores(100 * right.mean().item(), 100 * by_class.mean().item(), len(truth))
