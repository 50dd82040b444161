"""Figures that describe a model's predictions. Adaptation works towards most, so they do not judge it."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.centroids import assign_to_centroids
from audoformer.core.clustering import adjusted_mutual_information, k_means
from audoformer.core.judge import effective_classes
from audoformer.core.outputs import Outputs
from audoformer.core.sample import Sample

# A run's images are in the order of their digests, so the first few thousand are a fair sample.
SAMPLE = 3000


def measure(before: Outputs, now: Outputs) -> dict[str, Any]:
    """The figures that are logged at each refresh."""
    predicted, sample = now.logits.argmax(dim=1), now.map(lambda part: part[:SAMPLE])
    counts = predicted.bincount(minlength=now.logits.shape[1])
    return {
        "changed_share": _share(predicted != before.logits.argmax(dim=1)),
        "effective_classes": float(effective_classes(counts)),
        "agreement": _agreement(sample),
        "class_ami": class_ami(sample.features, sample.logits),
        "nuclear_norm": nuclear_norm(sample.logits),
        "class_shares": [round(share, 6) for share in (counts / len(predicted)).tolist()],
    }


def compare(sample: Sample, before: Outputs, after: Outputs) -> dict[str, Any]:
    """The coherence is in the unadapted model's graph, which adaptation cannot have bent its way."""

    def figures(now: Outputs) -> dict[str, Any]:
        predicted = sample.of_nodes(now.logits).argmax(dim=1)
        return measure(before, now) | {"coherence": float(sample.inputs.spaces[0].coherence(predicted))}

    return {"before": figures(before), "after": figures(after)}


def class_ami(features: Tensor, logits: Tensor) -> float:
    """The adjusted mutual information of the predictions and a k-means clustering of the features."""
    predicted = logits.argmax(dim=1)
    return adjusted_mutual_information(predicted, k_means(F.normalize(features), len(predicted.unique())))


def nuclear_norm(logits: Tensor) -> float:
    """Of the softmax matrix, as a share of its largest value: 1 for sure predictions in equal shares."""
    # From the Gram matrix, which is faster than an SVD. Its roots need float64, which mps lacks.
    probs = (logits.cpu() if logits.is_mps else logits).softmax(dim=1).double()
    gram = probs.T @ probs if len(probs) > probs.shape[1] else probs @ probs.T
    norm = torch.linalg.eigvalsh(gram).clamp(min=0).sqrt().sum()
    return float(norm) / math.sqrt(min(logits.shape) * len(logits))


def _agreement(outputs: Outputs) -> float | None:
    if outputs.aux_features is None or outputs.aux_logits is None:
        return None
    main, _ = assign_to_centroids(F.normalize(outputs.features), outputs.logits)
    auxiliary, _ = assign_to_centroids(F.normalize(outputs.aux_features), outputs.aux_logits)
    return _share(main == auxiliary)


def _share(flags: Tensor) -> float:
    return int(flags.sum()) / len(flags)
