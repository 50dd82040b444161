"""What a model gives for a set of images."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Outputs(NamedTuple):
    """The paper's f, z, f_a and z_a, and the embeddings that f is made from.

    f_a and z_a are None where no ADM ran.
    """

    features: Tensor
    logits: Tensor
    aux_features: Tensor | None
    aux_logits: Tensor | None
    embeddings: Tensor

    def map(self, function: Callable[[Tensor], Tensor]) -> "Outputs":
        return self._replace(**{name: function(part) for name, part in self.present().items()})

    def present(self) -> dict[str, Tensor]:
        return {name: part for name, part in self._asdict().items() if part is not None}

    @property
    def auxiliary(self) -> tuple[Tensor, Tensor]:
        """f_a and z_a, for a caller that has had the ADM run."""
        assert self.aux_features is not None and self.aux_logits is not None
        return self.aux_features, self.aux_logits
