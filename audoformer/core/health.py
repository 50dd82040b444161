"""How an adaptation went, as far as can be told without labels."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core import anchoring, checks
from audoformer.core.centroids import assign_to_centroids
from audoformer.core.clustering import adjusted_mutual_information, k_means
from audoformer.core.copies import GraphCache, graph_of_originals
from audoformer.core.evidence import Evidence
from audoformer.core.labelling import NEIGHBOURS
from audoformer.core.outputs import Outputs
from audoformer.core.propagation import effective_classes, fits_uniform_prior, misplaced_share
from audoformer.core.tiles import class_sums
from audoformer.core.verdict import Signs, judge

# The images are in the order of their digests, so the first few thousand are a fair sample.
SAMPLE = 3000
_SAMPLED_PER_CLASS = 16  # with many classes the verdict needs more, or a half has too few of each


def measure(before: Outputs, now: Outputs) -> dict[str, Any]:
    """The figures that are logged at each refresh."""
    predicted, classes = now.logits.argmax(dim=1), now.logits.shape[1]
    sample = now.map(lambda part: part[:SAMPLE])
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
    graphs: GraphCache | None = None,
) -> tuple[dict[str, Any], str | None]:
    """The summary's `health`, and a warning if there is cause for one.

    `tested` says that the method has checked its assumption, on every image and not on a sample. The guide
    and the labels in `evidence` are further witnesses, and rows whose `weights` are 0 are left out.
    """
    classes, given = before.logits.shape[1], None if evidence is None else evidence.labels
    rows = _sample(before.logits, weights, given, seed)
    # The unadapted model's graph, which adaptation cannot have bent to agree with itself.
    spaces = [before.embeddings]
    if evidence is not None and evidence.guide_embeddings is not None:
        spaces.append(evidence.guide_embeddings)
    build = graphs or graph_of_originals
    graph, copies = build([space[rows] for space in spaces], classes, NEIGHBOURS, "torch")
    logits = copies.mean(before.logits[rows])
    old, new = logits.argmax(dim=1), copies.mean(after.logits[rows]).argmax(dim=1)
    health: dict[str, Any] = {
        "assumed_shares": assumption,
        "support": support(logits, new),
        "before": measure(before, before) | {"coherence": graph.coherence(old)},
        "after": measure(before, after) | {"coherence": graph.coherence(new)},
    }

    if evidence is not None and evidence.guide_logits is not None:
        logits = checks.standardised(logits) + checks.standardised(copies.mean(evidence.guide_logits[rows]))
    given = None if given is None else copies.label(given[rows])
    even = assumption == "equal" and (tested or fits_uniform_prior(graph, logits))
    counts, uniform = new.bincount(minlength=classes), logits.new_full((classes,), 1 / classes)
    prior = uniform if even else counts / len(new) if assumption == "stated" else None
    replicated, unseen = checks.replicate(graph, logits, new, prior, given, seed)
    mended = torch.zeros_like(old) if given is None else (unseen == given).long() - (old == given).long()
    signs = Signs(
        images=len(new),
        coverage=anchoring.covered_share(counts),
        changed=_share(old != new),
        effective_classes=(effective_classes(old), effective_classes(new)),
        coherence_gain=health["after"]["coherence"] - health["before"]["coherence"],
        agreement_gain=graph.agreement(new) - graph.agreement(old),
        stated=assumption == "stated",
        skewed=assumption == "equal" and not even,
        bias=misplaced_share(old, uniform) if even else 0.0,
        naming_margin=checks.naming_margin(logits, new),
        replicated=replicated,
        guided=evidence is not None and evidence.guide_logits is not None,
        labelled=(int((mended > 0).sum()), int((mended < 0).sum())),
    )
    verdict = judge(signs)
    health["checks"] = {
        name: getattr(signs, name) for name in ("coverage", "naming_margin", "replicated", "bias")
    }
    return health | verdict._asdict(), verdict.warning


def _sample(logits: Tensor, weights: Tensor | None, given: Tensor | None, seed: int) -> Tensor:
    """Rows at random, with those that have a true label first."""
    rows = torch.randperm(len(logits), generator=torch.Generator().manual_seed(seed)).to(logits.device)
    if weights is not None and weights.any():
        rows = rows[weights[rows] > 0]
    if given is not None:
        rows = rows[(given[rows] < 0).long().argsort(stable=True)]
    return rows[: max(SAMPLE, _SAMPLED_PER_CLASS * logits.shape[1])].sort().values


def support(old_logits: Tensor, predicted: Tensor) -> float:
    """The share of images whose class, taken as a whole, the unadapted model also gives that name."""
    sums = class_sums(old_logits.softmax(dim=1), predicted, old_logits.shape[1])
    return _share(sums.argmax(dim=1)[predicted] == predicted)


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
