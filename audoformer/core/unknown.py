"""Find the images that belong to none of the classes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.core.graph import Graph

THRESHOLD = 0.5


def stranger_scores(graph: Graph, logits: Tensor) -> Tensor:
    """From 0 to 1: the doubt that is left when each image's neighbours have had their say."""
    return 1 - graph.propagate(logits.softmax(dim=1), 0.85).amax(dim=1)


class Detector(NamedTuple):
    """Tells strangers by the adapted model alone. An image is one if its score is over `threshold`."""

    centre: Tensor
    exemplars: Tensor
    exemplar_scores: Tensor
    threshold: Tensor

    def scores(self, embeddings: Tensor, logits: Tensor) -> Tensor:
        """[N], from 0 to 1, on the device of the adapted model's `embeddings` and `logits`."""
        centre, exemplars, scores, _ = (part.to(embeddings.device) for part in self)
        points = F.normalize(embeddings.float() - centre)
        return torch.cat([scores[(tile @ exemplars.T).argmax(dim=1)] for tile in points.split(4096)])


def fit_detector(embeddings: Tensor, logits: Tensor, scores: Tensor) -> Detector:
    centre = embeddings.mean(dim=0)
    parts = centre, F.normalize(embeddings[:2048] - centre), scores[:2048], torch.tensor(THRESHOLD)
    return Detector(*(part.cpu().clone() for part in parts))
