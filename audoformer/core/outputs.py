"""What a model gives for a set of images."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Outputs(NamedTuple):
    """A model's outputs, with one row for each image."""

    features: Tensor
    """What the classifier reads: the paper's f."""
    logits: Tensor
    """The paper's z."""
    aux_features: Tensor | None
    """The paper's f_a, from the auxiliary domain module (ADM). None if no ADM ran."""
    aux_logits: Tensor | None
    """The paper's z_a. None if no ADM ran."""
    embeddings: Tensor
    """The backbone's output, from which the neck makes the features."""

    def map(self, function: Callable[[Tensor], Tensor]) -> "Outputs":
        """Apply `function` to each part that is not None."""
        return self._replace(**{name: function(part) for name, part in self.present().items()})

    def present(self) -> dict[str, Tensor]:
        """The parts that are not None, by name."""
        return {name: part for name, part in self._asdict().items() if part is not None}

    @property
    def auxiliary(self) -> tuple[Tensor, Tensor]:
        """The ADM's features and logits. The ADM must have run."""
        assert self.aux_features is not None and self.aux_logits is not None
        return self.aux_features, self.aux_logits
