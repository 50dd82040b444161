"""How far to trust a second model, beside the user's own.

Similar images share a class, so the better of two models is the one whose predictions follow the neighbour
graph, and the better of two spaces is the one in which the classes come apart. Neither shows that the guide
speaks of the same classes as the model, so that is tested first.
"""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from audoformer.core.evidence import Evidence
from audoformer.core.graph import Graph
from audoformer.core.propagation import clustered_probs
from audoformer.core.survey import Survey

_GUIDE_STD = 2.5  # the standard deviation of the combined logits, where the guide has all the weight
_NAMES_FIT = 0.6, 0.85  # `_fit_of_names` from which a guide's names are believed at all, and in full
_DEBIASING = 0.9  # of each class's mean logit; the rest still tells of a target that has one class
_LABELS_TO_VOUCH = 10  # true labels that can overrule that test
_RELEVANT = (
    0.25,
    0.5,
)  # a space's coherence, as a share of the other's, from which it counts at all, and in full
_STANDS_IN = 0.4, 0.65  # the weights from which a guide's logits serve as its embeddings at all, and in full
_STAND_IN = 0.8  # and their share of the graph then
_NEGLIGIBLE = 0.05  # a smaller weight is none
_PERFECT = 1.01  # just over the highest coherence, so that no weight is infinite
_MATCHING_SHARPNESS = 20.0  # on scores of unit spread: near enough to a one-to-one matching
_MATCHING_STEPS = 100


class Trust(NamedTuple):
    """The guide's weights, from 0 to 1. The model has the rest."""

    logits: float = 0.0
    embeddings: float = 0.0


def weigh(survey: Survey) -> Trust:
    nodes, of_logits = survey.nodes, 0.0
    if nodes.guide_logits is not None:
        graph = survey.graph(0.0 if nodes.guide_embeddings is None else 0.5)
        own, guides = (_coherence(graph, logits) for logits in (nodes.logits, nodes.guide_logits))
        guides *= _belief_in_names(nodes.logits, nodes.guide_logits, nodes.given)
        of_logits = _share(own / (_PERFECT - own), guides / (_PERFECT - guides))
    if nodes.guide_embeddings is None:  # any logits are coherent in their own space, so it cannot be tested
        return Trust(of_logits, _STAND_IN * _ramp(of_logits, *_STANDS_IN))
    logits = centred(combined(nodes, *factors(nodes, of_logits)))
    return Trust(of_logits, _share(*_qualities([survey.graph(0.0), survey.graph(1.0)], logits)))


def factors(evidence: Evidence, weight: float) -> tuple[float, float]:
    """What to multiply the model's logits and the guide's by. The guide's own scale makes no difference."""
    if evidence.guide_logits is None or not weight:
        return 1.0, 0.0
    own, guides = logit_std(evidence.logits), logit_std(evidence.guide_logits)
    together = (1 - weight) * own + weight * _GUIDE_STD
    return (1 - weight) * together / own, weight * together / guides


def combined(evidence: Evidence, own: float, guides: float) -> Tensor:
    return own * evidence.logits + (0.0 if evidence.guide_logits is None else guides * evidence.guide_logits)


def centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(dim=1, keepdim=True)


def logit_std(logits: Tensor) -> float:
    return float(centred(logits).square().mean().sqrt()) + 1e-12


def matching(scores: Tensor) -> Tensor:
    """A column for each row of a square matrix, nearly one to one, with a high sum (Sinkhorn's method)."""
    plan = scores * _MATCHING_SHARPNESS / logit_std(scores)
    for _ in range(_MATCHING_STEPS):
        plan = plan.log_softmax(dim=0).log_softmax(dim=1)
    return plan.argmax(dim=1)


def _coherence(graph: Graph, logits: Tensor) -> float:
    """Without the bias for each class, which the labelling mends, and which could hide all else."""
    return max(graph.coherence((logits - logits.mean(dim=0)).argmax(dim=1)), 0.0)


def _belief_in_names(logits: Tensor, guide_logits: Tensor, given: Tensor) -> float:
    labelled = given >= 0
    own, guides = (int((part.argmax(dim=1) == given).sum()) for part in (logits, guide_logits))
    if labelled.sum() >= _LABELS_TO_VOUCH and guides > max(own, int(labelled.sum()) / 2):
        return 1.0
    return _ramp(_fit_of_names(logits, guide_logits), *_NAMES_FIT)


def _fit_of_names(logits: Tensor, guide_logits: Tensor) -> float:
    """The model's support for the guide's groups under their own names, as a share of that under the best."""
    groups = F.one_hot(guide_logits.argmax(dim=1), logits.shape[1]).to(logits)
    debiased = centred(logits - _DEBIASING * logits.mean(dim=0))
    support = groups.T @ debiased / groups.sum(dim=0).clamp(min=1).sqrt()[:, None]
    best = support.gather(1, matching(support)[:, None]).sum()
    return float(support.trace() / best) if best > 0 else 1.0


def _qualities(graphs: list[Graph], logits: Tensor) -> list[float]:
    """The fewer edges a space's own clustering cuts, the better, if that space knows these classes at all."""
    coherences = [_coherence(graph, logits) for graph in graphs]
    uniform = logits.new_full((logits.shape[1],), 1 / logits.shape[1])
    return [
        _ramp(coherence / (max(coherences) + 1e-12), *_RELEVANT)
        / (_PERFECT - graph.coherence(clustered_probs(graph, logits, uniform).argmax(dim=1)))
        for graph, coherence in zip(graphs, coherences, strict=True)
    ]


def _share(own: float, guides: float) -> float:
    share = guides / (own + guides + 1e-12)
    return share if share > _NEGLIGIBLE else 0.0


def _ramp(value: float, low: float, high: float) -> float:
    return min(max((value - low) / (high - low), 0.0), 1.0)
