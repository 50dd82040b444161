"""What the network needs of the part that turns images into embeddings."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from audoformer.errors import InputError
from audoformer.models.architecture import Architecture


def joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


class Backbone(nn.Module, ABC):
    """Can run in two parts, so that the state between its frozen blocks and the rest can be cached."""

    embedding_width: int
    depth: int
    """How many blocks, or stages, --train-blocks counts."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.frozen_blocks = 0
        self.reference = False
        self.grad_checkpoint = False
        self.unused_weights: dict[str, Tensor] = {}
        """Those that came in its checkpoint and play no part in a prediction. An export puts them back."""

    def require_blocks(self, blocks: int | None) -> None:
        if blocks is not None and blocks > self.depth:
            raise InputError(f"--train-blocks {blocks} is more than this backbone's {self.depth} blocks.")

    @abstractmethod
    def train_last(self, blocks: int | None) -> None:
        """Freeze all that comes before the last `blocks` blocks. With None, or every block, nothing is."""

    @abstractmethod
    def resize(self, image_size: int) -> None: ...

    @abstractmethod
    def embed(self, inputs: Tensor, from_state: bool = False) -> Tensor:
        """[B, embedding_width], of images or of their `frozen_state`."""

    @abstractmethod
    def frozen_state(self, images: Tensor) -> Tensor: ...

    @property
    @abstractmethod
    def state_shape(self) -> tuple[int, ...] | None:
        """Of one image's `frozen_state`, or None where there is none to cache."""

    @abstractmethod
    def training_flops(self) -> float:
        """Of the blocks that train, forward and backward, for one image."""

    @abstractmethod
    def chunks(self, inputs: Tensor, from_state: bool = False) -> tuple[Tensor, ...]:
        """A batch in the parts that run fastest. No backbone mixes images, so their results can be joined."""
