"""Figures that describe a model's predictions. Adaptation optimises most, so they cannot judge it."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.centroids import assign_to_centroids
from audoformer.core.judge import effective_classes
from audoformer.core.outputs import Outputs
from audoformer.core.sample import Sample

SAMPLE = 3000
"""The costlier figures use this many images. A run sorts by digest, so its first ones are a fair sample."""
_SHUFFLES = 8


def measure(before: Outputs, now: Outputs) -> dict[str, Any]:
    """The figures that need no neighbour graph. Training logs them whenever it labels the images again."""
    predicted = now.logits.argmax(dim=1)
    counts = predicted.bincount(minlength=now.logits.shape[1])
    sample = now.map(lambda part: part[:SAMPLE])
    clusters, _ = assign_to_centroids(F.normalize(sample.features), sample.logits)
    agreement = None
    if sample.aux_features is not None and sample.aux_logits is not None:
        aux_clusters, _ = assign_to_centroids(F.normalize(sample.aux_features), sample.aux_logits)
        agreement = _share(clusters == aux_clusters)
    return {
        "changed_share": _share(predicted != before.logits.argmax(dim=1)),
        "effective_classes": float(effective_classes(counts)),
        "agreement": agreement,
        "class_ami": adjusted_mutual_information(predicted[:SAMPLE], clusters),
        "nuclear_norm": nuclear_norm(sample.logits),
        "class_shares": [round(share, 6) for share in (counts / len(predicted)).tolist()],
    }


def compare(sample: Sample, before: Outputs, after: Outputs) -> dict[str, Any]:
    """The "before" and "after" of a summary's `health`.

    Both coherences use the original model's neighbour graph, which the adaptation has not changed.
    """

    def figures(now: Outputs) -> dict[str, Any]:
        predicted = sample.of_nodes(now.logits).argmax(dim=1)
        return measure(before, now) | {"coherence": float(sample.inputs.spaces[0].coherence(predicted))}

    return {"before": figures(before), "after": figures(after)}


def nuclear_norm(logits: Tensor) -> float:
    """The softmax matrix's nuclear norm over its largest value: 1 for sure predictions in equal shares."""
    # The Gram matrix's eigenvalues cost less than an SVD, but their roots need float64.
    probs = logits.cpu().softmax(dim=1).double()
    gram = probs.T @ probs if len(probs) > probs.shape[1] else probs @ probs.T
    singular_values = torch.linalg.eigvalsh(gram).clamp(min=0).sqrt()
    return float(singular_values.sum()) / math.sqrt(min(logits.shape) * len(logits))


def adjusted_mutual_information(first: Tensor, second: Tensor) -> float:
    """How well two labellings match: 0 by chance, and 1 if they make the same groups.

    scikit-learn has this too, but importing it would add a second to every run.
    """
    first, second = first.cpu(), second.cpu()
    mean_entropy = (_entropy(first) + _entropy(second)) / 2

    def mutual_information(other: Tensor) -> float:
        pairs = first * (other.max() + 1) + other
        return 2 * mean_entropy - _entropy(pairs)

    generator = torch.Generator().manual_seed(0)
    shuffled = [second[torch.randperm(len(second), generator=generator)] for _ in range(_SHUFFLES)]
    by_chance = sum(map(mutual_information, shuffled)) / _SHUFFLES
    if mean_entropy - by_chance < 1e-5:  # both have one group, or both a group for each row
        return 1.0
    return (mutual_information(second) - by_chance) / (mean_entropy - by_chance)


def _entropy(labels: Tensor) -> float:
    _, counts = labels.unique(return_counts=True)
    return float(torch.special.entr(counts / len(labels)).sum())


def _share(flags: Tensor) -> float:
    return int(flags.sum()) / len(flags)
