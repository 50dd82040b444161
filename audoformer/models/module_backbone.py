"""Any classifier as a backbone: its own forward pass, with the head taken out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor, fx, nn
from torch.utils.checkpoint import checkpoint

from audoformer.errors import InputError, first_line
from audoformer.models.architecture import Architecture
from audoformer.models.backbone import Backbone
from audoformer.models.blocks import Blocks, find_blocks
from audoformer.models.heap import in_chunks
from audoformer.models.readout import embeddings

# In the largest activation: 24 for EfficientNet-B0 and ConvNeXt-T, 16 for a ResNet, 12 for ViT-B.
_VALUES_A_PIXEL = 24


class _ReachedError(Exception):
    """Ends a forward pass at the first block that trains."""


def probe_images(shape: Sequence[int], count: int = 2) -> Tensor:
    return torch.randn(count, *shape, generator=torch.Generator().manual_seed(0), device="cpu")


def agree(actual: Tensor, expected: Tensor) -> bool:
    """Up to the rounding of fp32 sums that are taken in another order."""
    error = (actual - expected).abs().max() if actual.shape == expected.shape else torch.inf
    return bool(error <= 1e-3 * expected.abs().max() + 1e-7)


class ModuleBackbone(Backbone):
    """The module stays in eval mode, so it has no dropout and BatchNorm keeps its statistics."""

    def __init__(
        self,
        module: nn.Module,
        architecture: Architecture,
        heads: list[dict[str, Any]],
        input_shape: tuple[int, ...],
        embedding_width: int,
    ) -> None:
        """`heads` are as `readout` describes them."""
        super().__init__(architecture)
        self.module = module.eval()
        self.heads = heads
        self.input_shape = input_shape
        self.embedding_width = embedding_width
        self.traced_tensors: dict[str, Tensor] = {}
        """What a trace of the module needs beyond its state dict."""
        self._state_shapes: dict[int, tuple[int, ...] | None] = {0: None}

    @property
    def _is_trace(self) -> bool:
        return isinstance(self.module, fx.GraphModule) and "blocks" in self.architecture.arguments

    @cached_property
    def blocks(self) -> Blocks:
        if self._is_trace:
            return Blocks([], self.architecture.arguments["blocks"])
        with torch.no_grad():
            return find_blocks(self.module, lambda: self.embed(self._probe(1)))

    @property
    def depth(self) -> int:  # type: ignore[override]
        return len(self.blocks.parameters) - 1

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    def train_last(self, blocks: int | None) -> None:
        self.frozen_blocks = 0 if blocks is None else self.depth - blocks
        self.module.requires_grad_(self.frozen_blocks == 0)
        for names in self.blocks.parameters[self.frozen_blocks :] if self.frozen_blocks else ():
            for name in names:
                self.module.get_parameter(name).requires_grad_(True)

    def resize(self, image_size: int) -> None:
        channels, old = self.input_shape[0], max(self.input_shape[1:])
        if image_size == old:
            return
        try:
            if "steps" in self.architecture.arguments:
                raise ValueError(f"it was recorded at {old} pixels")
            set_input_size = getattr(self.module, "set_input_size", None)
            if callable(set_input_size) and not getattr(self.module, "dynamic_img_size", False):
                set_input_size(img_size=(image_size, image_size))
                self.architecture.arguments["img_size"] = image_size
            self.input_shape = (channels, image_size, image_size)
            with torch.no_grad():
                if (width := self.embed(self._probe(1)).shape[1]) != self.embedding_width:
                    raise ValueError(f"its head reads {self.embedding_width} values, and would get {width}")
        except (RuntimeError, ValueError, AssertionError) as error:
            raise InputError(
                f"This model cannot take --image-size {image_size}: {first_line(error)}"
            ) from error

    def training_flops(self) -> float:
        from torch.utils.flop_counter import FlopCounterMode

        def counted(part: Callable[[Tensor], Tensor]) -> int:
            with torch.enable_grad(), FlopCounterMode(display=False) as counter:
                part(self._probe(1))
            return counter.get_total_flops()

        return 3.0 * (counted(self.embed) - (counted(self.frozen_state) if self.state_shape else 0))

    def chunks(self, inputs: Tensor, from_state: bool = False) -> tuple[Tensor, ...]:
        if self.reference or from_state:  # from a state, each part would cost a blank image
            return (inputs,)
        if not inputs.is_cpu or torch.compiler.is_compiling():
            return (inputs,)
        # Batch statistics need the whole batch, and a CPU sums them far less exactly channels last.
        if any(
            isinstance(part, nn.modules.batchnorm._BatchNorm) and part.training for part in self.modules()
        ):
            return (inputs,)
        if self._takes_channels_last:
            inputs = inputs.contiguous(memory_format=torch.channels_last)
        return in_chunks(inputs, _VALUES_A_PIXEL * self.input_shape[1] * self.input_shape[2])

    @cached_property
    def _takes_channels_last(self) -> bool:
        """It spares a CPU reordering the activations at each convolution, but a `view` of them may fail."""
        if sum(weight.ndim == 4 for weight in self.parameters()) < 2:  # one is a patch embedding
            return False
        images = self._probe(2)
        with torch.no_grad(), torch.autocast("cpu", enabled=False), suppress(RuntimeError):
            return agree(self.embed(images.contiguous(memory_format=torch.channels_last)), self.embed(images))
        return False

    def embed(self, inputs: Tensor, from_state: bool = False) -> Tensor:
        heads, count = [] if self._is_trace else self.heads, inputs.shape[0]
        with self._recomputing():
            if not from_state:
                return embeddings(self.module, heads, inputs, count)
            # One blank image goes through the frozen blocks, and the whole batch's state takes over from it.
            with self._first_trained.register_forward_pre_hook(lambda _, given: (inputs, *given[1:])):
                return embeddings(self.module, heads, inputs.new_zeros(1, *self.input_shape), count)

    def frozen_state(self, images: Tensor) -> Tensor:
        states: list[Tensor] = []

        def stop(_: nn.Module, given: tuple[Tensor, ...]) -> None:
            states.append(given[0])
            raise _ReachedError

        with self._first_trained.register_forward_pre_hook(stop), suppress(_ReachedError):
            self.module(images)
        return states[0].contiguous()

    @property
    def state_shape(self) -> tuple[int, ...] | None:
        """A probe shows whether the first trained block's input is all that the rest of the module needs."""
        if self.frozen_blocks not in self._state_shapes:
            images = self._probe(2)
            try:
                with torch.no_grad():
                    state = self.frozen_state(images)
                    suffices = len(state) == 2 and agree(self.embed(state, True), self.embed(images))
            except (RuntimeError, ValueError, TypeError, IndexError, AttributeError, AssertionError):
                suffices = False
            self._state_shapes[self.frozen_blocks] = tuple(state.shape[1:]) if suffices else None
        return self._state_shapes[self.frozen_blocks]

    @property
    def _first_trained(self) -> nn.Module:
        return self.module.get_submodule(self.blocks.names[min(self.frozen_blocks, self.depth - 1)])

    def _probe(self, count: int) -> Tensor:
        return probe_images(self.input_shape, count).to(next(self.parameters(), torch.empty(0)).device)

    @contextmanager
    def _recomputing(self) -> Iterator[None]:
        wanted = self.grad_checkpoint and torch.is_grad_enabled()
        names = self.blocks.names[self.frozen_blocks :] if wanted else []
        blocks = [self.module.get_submodule(name) for name in names]
        for block in blocks:
            vars(block)["forward"] = partial(checkpoint, block.forward, use_reentrant=False)
        try:
            yield
        finally:
            for block in blocks:
                del block.forward
