"""What is known about a set of images: the model's outputs, any true labels, and a guide's outputs."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

NO_LABEL = -1
NONE_OF_THE_CLASSES = -2
"""The true label of an image that belongs to no class of the model."""

_ROWS_AT_ONCE = 8192


class Evidence(NamedTuple):
    """Tensors on one device, each with a row for every image."""

    embeddings: Tensor
    logits: Tensor
    labels: Tensor
    """What the user gave: a class, `NONE_OF_THE_CLASSES` or `NO_LABEL`."""
    guide_embeddings: Tensor | None = None
    guide_logits: Tensor | None = None

    @property
    def spaces(self) -> list[Tensor]:
        """The model's embeddings, and then the guide's. A guide that gave only logits is seen by those."""
        if self.guide_embeddings is not None:
            return [self.embeddings, self.guide_embeddings]
        if self.guide_logits is not None:
            return [self.embeddings, self.guide_logits]
        return [self.embeddings]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Evidence":
        return Evidence._make(None if part is None else function(part) for part in self)

    def rows(self, chosen: Tensor | slice) -> "Evidence":
        return self.map(lambda part: part[chosen])

    def tiles(self) -> Iterator[tuple[slice, "Evidence"]]:
        """Yield a few thousand rows at a time, which keeps temporary tensors small on a large target."""
        for start in range(0, len(self.logits), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            yield rows, self.rows(rows)


def unlabelled(logits: Tensor) -> Tensor:
    """`NO_LABEL` for each row of `logits`."""
    return torch.full((len(logits),), NO_LABEL, device=logits.device)
