"""All that is known of a target's images, as tensors on one device."""

from typing import NamedTuple

import torch
from torch import Tensor


class Evidence(NamedTuple):
    embeddings: Tensor
    logits: Tensor
    guide_embeddings: Tensor | None = None
    guide_logits: Tensor | None = None
    labels: Tensor | None = None
    """The true classes that the user gave, and -1 for the other images."""

    @property
    def given(self) -> Tensor:
        """`labels`, or -1 for every image."""
        if self.labels is None:
            return torch.full((len(self.logits),), -1, device=self.logits.device)
        return self.labels

    @property
    def spaces(self) -> list[Tensor]:
        """The model's embeddings, and the guide's. Where it gave none, its logits stand in for them."""
        second = self.guide_logits if self.guide_embeddings is None else self.guide_embeddings
        return [self.embeddings] if second is None else [self.embeddings, second]

    def present(self) -> dict[str, Tensor]:
        return {name: part for name, part in self._asdict().items() if part is not None}

    def rows(self, chosen: Tensor) -> "Evidence":
        return Evidence(**{name: part[chosen] for name, part in self.present().items()})
