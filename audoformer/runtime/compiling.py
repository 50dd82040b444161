"""The backbone and the ADM as one compiled graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from audoformer.model.adm import Shard
from audoformer.model.network import AudoFormer
from audoformer.model.vit_backbone import ViTBackbone

Encode = Callable[[Tensor, bool, Shard | None], Tensor]


def compile_encoder(
    model: AudoFormer, device: torch.device, on_failure: Callable[[Exception], None]
) -> Encode:
    """If the compiler fails, `on_failure` is told. Unless it raises, the model goes on uncompiled."""
    # Earlier runs' graphs would count towards the compiler's limit on recompiles.
    torch._dynamo.reset_code(AudoFormer.encode.__code__)
    mode = "reduce-overhead" if device.type == "cuda" else None
    whole = isinstance(model.backbone, ViTBackbone)  # another library's code may need breaks in the graph
    current: Encode = torch.compile(model.encode, fullgraph=whole, dynamic=False, mode=mode)

    def encode(inputs: Tensor, from_state: bool, shard: Shard | None) -> Tensor:
        nonlocal current
        try:
            # DistributedDataParallel would otherwise have the graph cut at each of its buckets.
            with torch._dynamo.config.patch(optimize_ddp=False):
                return current(inputs, from_state, shard)
        except torch._dynamo.exc.TorchDynamoException as error:
            on_failure(error)
            current = model.encode
            return current(inputs, from_state, shard)

    return encode
