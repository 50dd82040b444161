"""Runs the model over batches: in mixed precision, compiled, and shared among processes."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from audoformer.core.outputs import Outputs
from audoformer.data.sampling import even_batches
from audoformer.data.transfer import to_device
from audoformer.models.adm import Shard
from audoformer.models.backbone import joined
from audoformer.models.int8 import frozen_layers_in
from audoformer.models.network import AudoFormer
from audoformer.reporting import Reporter
from audoformer.runtime.hardware import autocast
from audoformer.runtime.processes import Processes
from audoformer.training.compiling import Encode
from audoformer.training.feeds import PixelFeed


class Batch(NamedTuple):
    indices: Tensor
    """Of the whole batch, on the device."""
    inputs: Tensor
    """This process's rows."""
    real: Tensor | None
    """Which of those are not padding; None where batches are never padded."""


class _Forward(nn.Module):
    """Each process encodes its own rows. All then run the light head on the whole batch, so that the neck's
    BatchNorm, the diversity term, the MMD and the banks see what a single process would."""

    def __init__(self, model: AudoFormer, processes: Processes, precision: str, from_state: bool) -> None:
        super().__init__()
        self.model = model
        self.processes = processes
        self.precision = precision
        self.from_state = from_state
        self.encode: Encode = model.encode
        self.frozen_layers = frozen_layers_in(precision, model.backbone, model.training)

    def forward(self, inputs: Tensor, real: Tensor | None, count: int) -> Outputs:
        shard = None if real is None else Shard(real, self.processes.total)
        with autocast(self.processes.device, self.precision), self.frozen_layers:
            encoded = self.encode(inputs, self.from_state, shard)
        return self.model.head(self.processes.gather(encoded)[:count])


class Runner:
    def __init__(
        self,
        model: AudoFormer,
        feed: PixelFeed,
        processes: Processes,
        precision: str,
        compiled: Encode | None = None,
    ) -> None:
        self.model = model
        self.feed = feed
        self.processes = processes
        self.precision = precision
        self._graphed = compiled is not None and processes.device.type == "cuda"
        # A fixed number of rows spares a recompile for a short batch, and lets processes gather evenly.
        self._pads = compiled is not None or processes.size > 1
        self.forward = _Forward(model, processes, precision, feed.gives_state)
        self.forward.encode = compiled or model.encode

    def batches(self, batches: Sequence[Tensor], epoch: int | None, done: int = 0) -> Iterator[Batch]:
        device = self.processes.device
        rows = math.ceil(max(map(len, batches)) / self.processes.size)
        batches = batches[done:]
        shares = [
            self.processes.share(indices, rows) if self._pads else (indices, None) for indices in batches
        ]
        inputs = self.feed.inputs([own for own, _ in shares], epoch)
        for indices, (_, real), own_inputs in zip(batches, shares, inputs, strict=True):
            if self._graphed:
                torch.compiler.cudagraph_mark_step_begin()
            yield Batch(
                to_device(indices, device), own_inputs, None if real is None else to_device(real, device)
            )

    @torch.no_grad()
    def embeddings(self, batch: Batch) -> Tensor:
        """By the backbone alone, which leaves no trace in any statistics."""
        backbone, from_state = self.model.backbone, self.feed.gives_state
        with autocast(self.processes.device, self.precision):
            parts = [backbone.embed(part, from_state) for part in backbone.chunks(batch.inputs, from_state)]
        return self.processes.gather(joined(parts).float())[: len(batch.indices)]

    def observe(self, indices: Tensor, reporter: Reporter) -> Outputs:
        """The outputs for these images in eval mode. Every module is left in the mode it was in."""
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        batches = self.outputs(indices, reporter) if len(indices) else iter([self._no_outputs()])
        first = next(batches)
        result, start = first.map(lambda part: part.new_empty(len(indices), part.shape[1])), 0
        for outputs in chain([first], batches):
            for name, part in outputs.present().items():
                getattr(result, name)[start : start + len(part)] = part
            start += len(outputs.logits)
        for module, training in modes.items():
            module.training = training
        return result

    @torch.no_grad()
    def _no_outputs(self) -> Outputs:
        embeddings = torch.empty(0, self.model.backbone.embedding_width, device=self.processes.device)
        return Outputs(*self.model.classify(embeddings), None, None, embeddings)

    @torch.no_grad()
    def outputs(self, indices: Tensor, reporter: Reporter) -> Iterator[Outputs]:
        """A batch at a time, without augmentation."""
        batches = even_batches(indices, self.processes.pass_size(self.feed.settings.batch_size))
        for batch in reporter.track(self.batches(batches, None), "Classifying", len(batches)):
            yield self.forward(batch.inputs, None, len(batch.indices))
