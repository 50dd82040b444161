"""The interface of a backbone, which turns a batch of images into embeddings."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor, nn

from audoformer.errors import InputError
from audoformer.models.architecture import Architecture


def joined(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, without a copy when there is only one part."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


class Backbone(nn.Module, ABC):
    """A backbone can run in two parts, so that the output of its frozen blocks, its state, can be cached."""

    embedding_width: int
    depth: int
    """How many blocks, or stages, --train-blocks counts."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.frozen_blocks = 0
        self.reference = False
        """Whether to run the plain PyTorch code in place of every fast path."""
        self.grad_checkpoint = False
        self.unused_weights: dict[str, Tensor] = {}
        """Tensors from its checkpoint that play no part in a prediction. An export puts them back."""

    @property
    def device(self) -> torch.device:
        return next(chain(self.parameters(), self.buffers()), torch.empty(0)).device

    def require_blocks(self, blocks: int | None) -> None:
        if blocks is not None and blocks > self.depth:
            raise InputError(f"--train-blocks {blocks} is more than this backbone's {self.depth} blocks.")

    @abstractmethod
    def train_last(self, blocks: int | None) -> None:
        """Freeze all that comes before the last `blocks` blocks. With None, or every block, nothing is."""

    @abstractmethod
    def resize(self, image_size: int) -> None:
        """Make it take images of this size, or raise `InputError` if it cannot."""

    @abstractmethod
    def embed(self, inputs: Tensor, from_state: bool = False) -> Tensor:
        """The embeddings [B, embedding_width] of images or, with `from_state`, of their `frozen_state`."""

    @abstractmethod
    def frozen_state(self, images: Tensor) -> Tensor:
        """The output of the frozen blocks."""

    @property
    @abstractmethod
    def state_shape(self) -> tuple[int, ...] | None:
        """The shape of one image's `frozen_state`, or None if there is none to cache."""

    @abstractmethod
    def training_flops(self) -> float:
        """The floating-point operations of the trained blocks for one image, forward and backward."""

    @abstractmethod
    def chunks(self, inputs: Tensor, from_state: bool = False) -> tuple[Tensor, ...]:
        """Split a batch into the parts that run fastest. Their results can simply be joined."""
