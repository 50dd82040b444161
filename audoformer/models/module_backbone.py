"""A backbone that runs any classifier's own forward pass, and reads the embeddings out of it."""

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
from audoformer.models.exact_stem import ExactStem
from audoformer.models.heap import in_chunks
from audoformer.models.normalisation import has_statistics
from audoformer.models.readout import HeadLayer, embeddings
from audoformer.runtime.hardware import without_tf32

# The largest activation's bytes for each input pixel. It has 24 values in EfficientNet-B0 and ConvNeXt-T.
# Under autocast those take half the room, and the 16 of a ResNet's fp32 stem are the largest.
_BYTES_PER_PIXEL = 4 * 24
_BYTES_PER_PIXEL_UNDER_AUTOCAST = 4 * 16


class _StopForwardError(Exception):
    """Ends a forward pass at the first block that trains."""


def probe_images(shape: Sequence[int], count: int = 2) -> Tensor:
    """Random inputs of this shape, the same on every call."""
    return torch.randn(count, *shape, generator=torch.Generator().manual_seed(0), device="cpu")


def agree(actual: Tensor, expected: Tensor) -> bool:
    """Whether two results are equal, up to the rounding of fp32 sums that are taken in another order."""
    if actual.shape != expected.shape:
        return False
    return bool((actual - expected).abs().max() <= 1e-3 * expected.abs().max() + 1e-7)


class ModuleBackbone(Backbone):
    """The module stays in eval mode, so it has no dropout and BatchNorm keeps its statistics."""

    def __init__(
        self,
        module: nn.Module,
        architecture: Architecture,
        heads: list[HeadLayer],
        input_shape: tuple[int, ...],
        embedding_width: int,
    ) -> None:
        super().__init__(architecture)
        self.module = module.eval()
        self._has_statistics = has_statistics(module)
        self.heads = heads
        self.input_shape = input_shape
        self.embedding_width = embedding_width
        self.traced_tensors: dict[str, Tensor] = {}
        """What a trace of the module needs beyond its state dict."""
        self._state_shapes: dict[int, tuple[int, ...] | None] = {0: None}
        """`state_shape` for each number of frozen blocks that has been tried."""

    @property
    def _is_trace(self) -> bool:
        """Whether the module was rebuilt from a run's trace, and so returns the embeddings itself."""
        return isinstance(self.module, fx.GraphModule) and "blocks" in self.architecture.arguments

    @cached_property
    def blocks(self) -> Blocks:
        if self._is_trace:
            return Blocks([], self.architecture.arguments["blocks"])
        with torch.no_grad():
            return find_blocks(self.module, lambda: self.embed(self.probe(1)))

    @property
    def depth(self) -> int:  # type: ignore[override]
        return len(self.blocks.parameters) - 1

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    def train_last(self, blocks: int | None) -> None:
        self.frozen_blocks = 0 if blocks is None else self.depth - blocks
        self.module.requires_grad_(self.frozen_blocks == 0)
        if self.frozen_blocks:
            for names in self.blocks.parameters[self.frozen_blocks :]:
                for name in names:
                    self.module.get_parameter(name).requires_grad_(True)

    def resize(self, image_size: int) -> None:
        old_size = max(self.input_shape[1:])
        if image_size == old_size:
            return
        try:
            if "steps" in self.architecture.arguments:
                raise ValueError(f"it was recorded at {old_size} pixels")
            set_input_size = getattr(self.module, "set_input_size", None)
            if callable(set_input_size) and not getattr(self.module, "dynamic_img_size", False):
                set_input_size(img_size=(image_size, image_size))
                self.architecture.arguments["img_size"] = image_size
            self.input_shape = (self.input_shape[0], image_size, image_size)
            with torch.no_grad():
                width = self.embed(self.probe(1)).shape[1]
            if width != self.embedding_width:
                raise ValueError(f"its head reads {self.embedding_width} values, and would get {width}")
        except (RuntimeError, ValueError, AssertionError) as error:
            raise InputError(
                f"This model cannot take --image-size {image_size}: {first_line(error)}"
            ) from error

    def training_flops(self) -> float:
        from torch.utils.flop_counter import FlopCounterMode

        def forward_flops(part: Callable[[Tensor], Tensor]) -> int:
            with torch.enable_grad(), FlopCounterMode(display=False) as counter:
                part(self.probe(1))
            return counter.get_total_flops()

        frozen = forward_flops(self.frozen_state) if self.state_shape else 0
        return 3.0 * (forward_flops(self.embed) - frozen)  # a backward pass costs two forward ones

    def chunks(self, inputs: Tensor, from_state: bool = False) -> tuple[Tensor, ...]:
        if self.reference or from_state:  # from a state, each chunk would need its own blank image
            return (inputs,)
        if torch.compiler.is_compiling():
            return (inputs,)
        # Batch statistics need the whole batch, and a CPU sums them less exactly in channels-last order.
        if any(
            isinstance(part, nn.modules.batchnorm._BatchNorm) and part.training for part in self.modules()
        ):
            return (inputs,)
        per_pixel = _BYTES_PER_PIXEL_UNDER_AUTOCAST if torch.is_autocast_enabled("cpu") else _BYTES_PER_PIXEL
        chunks = in_chunks(inputs, per_pixel * self.input_shape[1] * self.input_shape[2])
        if self.takes_channels_last:
            return tuple(chunk.contiguous(memory_format=torch.channels_last) for chunk in chunks)
        return chunks

    @cached_property
    def takes_channels_last(self) -> bool:
        """Whether the module works channels last, which is faster but can break a `view`."""
        convolutions = sum(weight.ndim == 4 for weight in self.parameters())
        if convolutions < 2:  # a single one is a patch embedding
            return False
        images = self.probe(2)
        in_fp32 = torch.autocast(images.device.type, enabled=False)
        with torch.no_grad(), in_fp32, without_tf32(), suppress(RuntimeError):
            return agree(self.embed(images.contiguous(memory_format=torch.channels_last)), self.embed(images))
        return False

    def embed(self, inputs: Tensor, from_state: bool = False) -> Tensor:
        heads = [] if self._is_trace else self.heads
        count = inputs.shape[0]
        with self._checkpointing():
            if not from_state:
                return embeddings(self._run, heads, inputs, count)
            # A module cannot be entered halfway. So one blank image goes through the frozen blocks, and a
            # hook then swaps its activations for the batch's state.
            with self._first_trained_block.register_forward_pre_hook(lambda _, given: (inputs, *given[1:])):
                return embeddings(self._run, heads, inputs.new_zeros(1, *self.input_shape), count)

    def frozen_state(self, images: Tensor) -> Tensor:
        states: list[Tensor] = []

        def stop(_: nn.Module, given: tuple[Tensor, ...]) -> None:
            states.append(given[0])
            raise _StopForwardError

        with self._first_trained_block.register_forward_pre_hook(stop), suppress(_StopForwardError):
            self._run(images)
        return states[0].contiguous()

    @property
    def state_shape(self) -> tuple[int, ...] | None:
        """None unless a trial shows that the first trained block's input is all that later layers need."""
        if self.frozen_blocks not in self._state_shapes:
            images = self.probe(2)
            try:
                with torch.no_grad():
                    state = self.frozen_state(images)
                    suffices = len(state) == 2 and agree(self.embed(state, True), self.embed(images))
            except (RuntimeError, ValueError, TypeError, IndexError, AttributeError, AssertionError):
                suffices = False
            self._state_shapes[self.frozen_blocks] = tuple(state.shape[1:]) if suffices else None
        return self._state_shapes[self.frozen_blocks]

    def _run(self, images: Tensor) -> Any:
        return self._with_exact_stem(self.module, images)

    def _with_exact_stem(self, part: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if not (self._has_statistics and torch.is_autocast_enabled(self.device.type)):
            return part(*arguments, **keywords)
        with ExactStem(self.input_shape[0]):
            return part(*arguments, **keywords)

    @property
    def _first_trained_block(self) -> nn.Module:
        return self.module.get_submodule(self.blocks.names[min(self.frozen_blocks, self.depth - 1)])

    def probe(self, count: int) -> Tensor:
        return probe_images(self.input_shape, count).to(self.device)

    @contextmanager
    def _checkpointing(self) -> Iterator[None]:
        """With --grad-checkpoint, the trained blocks recompute their activations in the backward pass."""
        wanted = self.grad_checkpoint and torch.is_grad_enabled()
        names = self.blocks.names[self.frozen_blocks :] if wanted else []
        blocks = [self.module.get_submodule(name) for name in names]
        for block in blocks:
            # The backward pass recomputes a block outside of `_run`.
            forward = partial(self._with_exact_stem, block.forward)
            vars(block)["forward"] = partial(checkpoint, forward, use_reentrant=False)
        try:
            yield
        finally:
            for block in blocks:
                del block.forward
