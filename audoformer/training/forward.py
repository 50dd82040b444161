"""The model's forward pass in training: in mixed precision, and shared among the processes."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from audoformer.core.outputs import Outputs
from audoformer.data.sampling import even_batches
from audoformer.models.adm import Shard
from audoformer.models.fingerprint import in_eval_mode
from audoformer.models.int8 import frozen_layers_in
from audoformer.models.network import AudoFormer
from audoformer.models.vit_backbone import ViTBackbone
from audoformer.runtime.hardware import autocast, choose_precision
from audoformer.runtime.processes import Processes
from audoformer.settings import Settings
from audoformer.training.compiling import Encode
from audoformer.training.feeds import PixelFeed


class SharedForward(nn.Module):
    """Each process encodes its own rows, and then all of them run the head on the whole batch.

    So the neck's BatchNorm, the diversity term, the MMD and the bank see what a single process would.
    With `from_state`, the inputs are the cached output of the frozen blocks, and not images.
    """

    def __init__(
        self,
        model: AudoFormer,
        processes: Processes,
        precision: str,
        from_state: bool,
        compiled: Encode | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.processes = processes
        self.precision = precision
        self.from_state = from_state
        self.encode: Encode = compiled or model.encode
        self.frozen_layers = frozen_layers_in(precision, model.backbone, model.training)

    def forward(self, inputs: Tensor, real: Tensor | None, count: int) -> Outputs:
        """`real` marks the `inputs` that are not padding, and `count` is the size of the whole batch."""
        shard = None if real is None else Shard(real, self.processes.total)
        with autocast(self.processes.device, self.precision), self.frozen_layers:
            encoded = self.encode(inputs, self.from_state, shard)
        return self.model.head(self.processes.gather(encoded)[:count])

    @torch.no_grad()
    def embeddings(self, inputs: Tensor, count: int) -> Tensor:
        """The whole batch's embeddings. Only the backbone runs, so the head's statistics do not move."""
        backbone = self.model.backbone
        with autocast(self.processes.device, self.precision):
            parts = [
                backbone.embed(part, self.from_state) for part in backbone.chunks(inputs, self.from_state)
            ]
        return self.processes.gather(torch.cat(parts).float())[:count]


def with_shared_gradients(forward: SharedForward) -> nn.Module:
    """`forward`, wrapped so that a backward pass averages the gradients of all the processes."""
    if forward.processes.size == 1 or not any(weight.requires_grad for weight in forward.parameters()):
        return forward
    # The buffers agree already, since every BatchNorm sees the whole batch. Torch has renamed that switch.
    is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    options: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
    # Another library's model may have weights that no prediction uses, such as an auxiliary head's.
    options["find_unused_parameters"] = not isinstance(forward.model.backbone, ViTBackbone)
    return DistributedDataParallel(forward, gradient_as_bucket_view=True, **options)


def average_statistics(layers: Sequence[nn.Module], processes: Processes) -> None:
    """A backbone's BatchNorm in train mode sees one process's rows, and all must end with one model."""
    buffers = [buffer.data for layer in layers for buffer in layer.buffers(recurse=False)]
    statistics = [buffer for buffer in buffers if buffer.is_floating_point()]
    if processes.size == 1 or not statistics:
        return
    means = processes.total(torch.cat([buffer.flatten() for buffer in statistics])) / processes.size
    sizes = [buffer.numel() for buffer in statistics]
    for buffer, mean in zip(statistics, means.split(sizes), strict=True):
        buffer.copy_(mean.view_as(buffer))


def embed_from_feed(model: AudoFormer, feed: PixelFeed, settings: Settings, processes: Processes) -> Tensor:
    """Every image's embedding, from the centred inputs of a feed, which may be cached views."""
    precision = choose_precision(settings.precision, processes.device)
    forward = SharedForward(model, processes, precision, feed.gives_state)
    batches = even_batches(torch.arange(len(feed.loader.sources)), processes.pass_size(settings.batch_size))
    shares = [processes.share(indices, math.ceil(len(indices) / processes.size))[0] for indices in batches]
    with in_eval_mode(model):
        parts = [
            forward.embeddings(inputs, len(indices))
            for indices, inputs in zip(batches, feed.inputs(shares, None), strict=True)
        ]
    return torch.cat(parts)
