"""How an adaptation went, as far as can be told without labels."""

import math
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.centroids import assign_to_centroids
from audoformer.core.evidence import Evidence
from audoformer.core.graph import Graph
from audoformer.core.outputs import Outputs
from audoformer.core.propagation import effective_classes, fits_uniform_prior

# The images are in the order of their digests, so the first few thousand are a fair sample.
SAMPLE = 3000
_NEIGHBOURS = 5
_COLLAPSE = 0.5
_SPREADING = 1.2
_SPREADING_A_SKEW = 1.1
_SUPPORT = 0.55
_LEAST_SUPPORT = 0.3
_CLEAN_CLUSTERS = 0.8
_COHERENCE_MARGIN = 0.02
_ADVICE = "Keep the original model, which is unchanged, unless a few labelled images favour this one."


def measure(before: Outputs, now: Outputs) -> dict[str, Any]:
    """The figures that are logged at each refresh."""
    predicted, classes = now.logits.argmax(dim=1), now.logits.shape[1]
    sample = now.map(lambda part: part[:SAMPLE].cpu())
    return {
        "changed_share": _share(predicted != before.logits.argmax(dim=1)),
        "effective_classes": effective_classes(predicted),
        "agreement": _agreement(sample),
        "class_ami": class_ami(sample.features, sample.logits),
        "nuclear_norm": nuclear_norm(sample.logits),
        "class_shares": [
            round(share, 6) for share in (predicted.bincount(minlength=classes) / len(predicted)).tolist()
        ],
    }


def examine(
    before: Outputs,
    after: Outputs,
    assumption: str,
    tested: bool = False,
    *,
    evidence: Evidence | None = None,
    weights: Tensor | None = None,
    seed: int = 0,
) -> tuple[dict[str, Any], str | None]:
    """The summary's `health`, and a warning if there is cause for one.

    `tested` says that the method has checked its assumption, on every image and not on a sample.
    """
    old, new = (outputs.logits[:SAMPLE].cpu() for outputs in (before, after))
    # The unadapted model's graph, which adaptation cannot have bent to agree with itself.
    graph = Graph(before.embeddings[:SAMPLE].cpu(), old.shape[1], _NEIGHBOURS, "torch")
    health: dict[str, Any] = {
        "assumed_shares": assumption,
        "support": support(old, new.argmax(dim=1)),
        "before": measure(before, before) | {"coherence": graph.coherence(old.argmax(dim=1))},
        "after": measure(before, after) | {"coherence": graph.coherence(new.argmax(dim=1))},
    }
    skewed = assumption == "equal" and not tested and not fits_uniform_prior(graph, old)
    health["verdict"], reason = judge(health, skewed)
    health |= {"reasons": [reason] if reason else [], "next_step": _ADVICE if reason else ""}
    return health, reason and f"{reason} {_ADVICE}"


def judge(health: dict[str, Any], skewed: bool) -> tuple[str, str | None]:
    before, after = health["before"], health["after"]
    old, new = before["effective_classes"], after["effective_classes"]
    if new < _COLLAPSE * old and health["assumed_shares"] != "stated":
        return "collapse", f"The predictions collapsed, from about {old:.0f} classes to {new:.0f}."
    gained = after["coherence"] - before["coherence"]
    if gained < -_COHERENCE_MARGIN:
        return (
            "likely harm",
            "Adaptation probably did harm: similar images now get different classes more often.",
        )
    # A model that had collapsed on these images supports little, and mending it raises the coherence.
    if health["support"] < _LEAST_SUPPORT and gained < _COHERENCE_MARGIN:
        return "likely harm", "Adaptation probably did harm: it gave most groups of images another class."
    if skewed and new > _SPREADING_A_SKEW * old:
        return "likely harm", (
            "Adaptation may have done harm: it pulled the predictions towards equal class shares, which "
            "these images do not fit. The default method, with --class-shares auto, estimates them."
        )
    doubtful = health["support"] < _SUPPORT and after["coherence"] < _CLEAN_CLUSTERS
    if health["assumed_shares"] == "equal" and new > _SPREADING * old and doubtful:
        return "likely harm", (
            f"Adaptation may have done harm: it spread the predictions from about {old:.0f} classes to "
            f"{new:.0f}, which is right only if your classes are about equally common. "
            "If they are not, state --class-shares."
        )
    return "no sign of harm", None


def support(old_logits: Tensor, predicted: Tensor) -> float:
    """The share of images whose class, taken as a whole, the unadapted model also gives that name."""
    classes, rows = predicted.unique(return_inverse=True)
    probs = torch.zeros(len(classes), old_logits.shape[1]).index_add_(0, rows, old_logits.softmax(dim=1))
    return _share(probs.argmax(dim=1)[rows] == predicted)


def class_ami(features: Tensor, logits: Tensor) -> float:
    """The adjusted mutual information of the predictions and a k-means clustering of the features."""
    from sklearn.cluster import KMeans
    from sklearn.metrics import adjusted_mutual_info_score

    predicted = logits.argmax(dim=1)
    with warnings.catch_warnings(action="ignore"):  # about few distinct points, on a tiny target
        means = KMeans(len(predicted.unique()), n_init=1, random_state=0).fit(F.normalize(features).numpy())
        return float(adjusted_mutual_info_score(predicted.numpy(), means.labels_))


def nuclear_norm(logits: Tensor) -> float:
    """Of the softmax matrix, as a share of its largest value: 1 for sure predictions in equal shares."""
    norm = torch.linalg.matrix_norm(logits.softmax(dim=1), "nuc")
    return float(norm) / math.sqrt(min(logits.shape) * len(logits))


def _agreement(outputs: Outputs) -> float | None:
    if outputs.aux_features is None or outputs.aux_logits is None:
        return None
    main, _ = assign_to_centroids(F.normalize(outputs.features), outputs.logits)
    auxiliary, _ = assign_to_centroids(F.normalize(outputs.aux_features), outputs.aux_logits)
    return _share(main == auxiliary)


def _share(flags: Tensor) -> float:
    return flags.double().mean().item()
