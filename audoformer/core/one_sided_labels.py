"""True labels that show only one side of a target: a single class, or only the model's mistakes.

The labelling network takes its labels for a random sample. From one-sided labels it would conclude that
nearly every image has their class, or that the model is always wrong. Such labels therefore speak only for
the kinds of image that they cover, and the other images keep the labelling that was made without labels.
"""

import torch
from torch import Tensor

from audoformer.core.features import LabellingInputs
from audoformer.core.propagation import Labelling

_BELIEF_LEVELS = 3
_POORLY_COVERED = 0.5


def coverage_if_one_sided(inputs: LabellingInputs, without_labels: Labelling) -> Tensor | None:
    """For each node, how well the labels cover its kind, from 0 to 1. None unless they are one-sided.

    Nodes are grouped in two ways, neither of which reads a label: by their class `without_labels`, and by
    how far that labelling believes the original model's answer. A random sample covers all these groups, even
    on a target that really has one class, or that the model really gets all wrong.
    """
    labelled = inputs.labels >= 0
    labels = inputs.labels[labelled]
    original = inputs.logits.argmax(dim=1)
    classes = without_labels.probs.argmax(dim=1)

    shares = classes.bincount() / len(classes)
    classes_in_a_random_sample = (1 - (1 - shares) ** len(labels)).sum()
    name_few_classes = len(labels.unique()) <= (classes_in_a_random_sample / 2).round()
    are_all_mistakes = (original[labelled] != labels).all()
    if not (name_few_classes or are_all_mistakes):
        return None

    beliefs = without_labels.probs.gather(1, original[:, None])[:, 0]
    belief_levels = beliefs.argsort().argsort() * _BELIEF_LEVELS // len(beliefs)
    coverage = _coverage(classes, labelled) * _coverage(belief_levels, labelled)
    return coverage.where(~labelled, 1.0) if coverage.mean() < _POORLY_COVERED else None


def _coverage(groups: Tensor, labelled: Tensor) -> Tensor:
    """The labels in each node's group, as a share of those that a random sample would put there."""
    sizes = groups.bincount()
    found = groups[labelled].bincount(minlength=len(sizes))
    expected = sizes * labelled.float().mean()
    return (found[groups] / expected[groups]).clamp(max=1)


def blended(with_labels: Labelling, without_labels: Labelling, coverage: Tensor) -> Labelling:
    """A labelling in which each node follows the one `with_labels` as far as its `coverage` says."""
    weights = coverage[:, None]
    return with_labels._replace(
        probs=torch.lerp(without_labels.probs, with_labels.probs, weights),
        known=torch.lerp(without_labels.known, with_labels.known, weights),
        targets=torch.lerp(without_labels.targets, with_labels.targets, weights),
    )
