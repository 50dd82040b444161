"""`Adapter`: all that decides a label, on tensors."""

from typing import Any, Self

import torch
from torch import Tensor

from audoformer.core import health
from audoformer.core.evidence import Evidence
from audoformer.core.labelling import NEIGHBOURS, Labeller
from audoformer.core.outputs import Outputs
from audoformer_kernels import knn


class Adapter:
    """Adapts a linear head to a target, from its embeddings and logits."""

    def __init__(self, class_shares: str | Tensor = "auto", unknown: bool = False, seed: int = 0) -> None:
        self.class_shares = class_shares
        self.unknown = unknown
        self.seed = seed

    def fit(self, embeddings: Any, logits: Any) -> Self:
        evidence = Evidence(*(torch.as_tensor(part).float() for part in (embeddings, logits)))
        labeller = Labeller(self.class_shares, NEIGHBOURS, knn.resolve_backend(evidence.logits.device))
        self.labels_, _, self._head, _ = labeller(evidence)
        fitted = self._head.apply(evidence.embeddings, evidence.logits)
        self.probabilities_ = fitted.softmax(dim=1)
        before, after = (
            Outputs(evidence.embeddings, scores, None, None, evidence.embeddings)
            for scores in (evidence.logits, fitted)
        )
        self.health_, _ = health.examine(before, after, labeller.assumption, labeller.tests_prior)
        return self

    def predict_proba(self, embeddings: Any, logits: Any) -> Tensor:
        return self._head.apply(*(torch.as_tensor(part).float() for part in (embeddings, logits))).softmax(1)
