"""Cut a CPU's batch so that its activations fit in memory that the process already has."""

import math

import torch
from torch import Tensor

_LARGEST_REUSED = (
    32 << 20
)  # glibc maps any larger block afresh, and every step then faults its pages in again


def in_chunks(batch: Tensor, values_an_image: int) -> tuple[Tensor, ...]:
    """Even parts whose largest activation, of so many fp32 values an image, can reuse freed memory."""
    if batch.device.type != "cpu" or torch.compiler.is_compiling():
        return (batch,)
    most = max((_LARGEST_REUSED - 4096) // (4 * values_an_image), 1)
    return batch.tensor_split(math.ceil(len(batch) / most)) if len(batch) > most else (batch,)
