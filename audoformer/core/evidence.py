"""All that is known of a target's images, as tensors on one device."""

from typing import NamedTuple

from torch import Tensor


class Evidence(NamedTuple):
    embeddings: Tensor
    logits: Tensor
    guide_embeddings: Tensor | None = None
    guide_logits: Tensor | None = None
    labels: Tensor | None = None
    """The true classes that the user gave, and -1 for the other images."""
