"""How far to trust a second model, beside the user's own."""

from typing import NamedTuple

from torch import Tensor

from audoformer.core.evidence import Evidence
from audoformer.core.graph import Graph


class Trust(NamedTuple):
    """The guide's shares, from 0 to 1. The model has the rest."""

    logits: float = 0.0
    embeddings: float = 0.0


def weigh(evidence: Evidence, neighbours: int, knn_backend: str) -> Trust:
    if evidence.guide_embeddings is None and evidence.guide_logits is None:
        return Trust()
    second = evidence.embeddings if evidence.guide_embeddings is None else evidence.guide_embeddings
    graphs = [
        Graph(space, evidence.logits.shape[1], neighbours, knn_backend)
        for space in (evidence.embeddings, second)
    ]
    own = [max(graph.coherence(evidence.logits.argmax(dim=1)), 1e-6) for graph in graphs]
    space = 0.0 if evidence.guide_embeddings is None else own[1] / sum(own)
    if evidence.guide_logits is None:
        return Trust(0.0, space)
    crossed = max(graphs[0].coherence(evidence.guide_logits.argmax(dim=1)), 0.0)
    return Trust(crossed / (crossed + own[1]), space)


def combined_logits(evidence: Evidence, trust: Trust) -> Tensor:
    if evidence.guide_logits is None:
        return evidence.logits
    return evidence.logits.lerp(evidence.guide_logits, trust.logits) / max(trust.logits, 1 - trust.logits)


def spaces(evidence: Evidence, trust: Trust) -> tuple[list[Tensor], list[float]]:
    """The embeddings that the graph joins, and their weights."""
    if evidence.guide_embeddings is None or not trust.embeddings:
        return [evidence.embeddings], [1.0]
    return [evidence.embeddings, evidence.guide_embeddings], [1 - trust.embeddings, trust.embeddings]
