"""Split a batch on a CPU, so that its activations fit in memory that the process already has."""

import math

import torch
from torch import Tensor

# glibc gets any larger block afresh from the kernel, and every step then pays for its page faults again.
_LARGEST_REUSED = 32 * 2**20  # bytes
_ALLOCATION_OVERHEAD = 4096


def in_chunks(batch: Tensor, bytes_per_image: int) -> tuple[Tensor, ...]:
    """Equal parts of the batch. `bytes_per_image` is the size of one image's largest activation."""
    if batch.device.type != "cpu" or torch.compiler.is_compiling():
        return (batch,)
    most_images = max((_LARGEST_REUSED - _ALLOCATION_OVERHEAD) // bytes_per_image, 1)
    return batch.tensor_split(math.ceil(len(batch) / most_images)) if len(batch) > most_images else (batch,)
