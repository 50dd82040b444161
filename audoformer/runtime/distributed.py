"""The processes that share a run. A run without `torchrun` is a world of one."""

import atexit
import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from audoformer.processes import processes_in_all


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, device: torch.device) -> "World":
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if processes_in_all() > 1 and not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            atexit.register(dist.destroy_process_group)
        return cls(device, dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls(device)

    def share(self, indices: Tensor, rows: int) -> tuple[Tensor, Tensor]:
        """This process's `rows` of a batch, padded with repeats, and which of them are real."""
        positions = torch.arange(self.rank * rows, (self.rank + 1) * rows)
        return indices[positions % len(indices)], positions < len(indices)

    def gather(self, rows: Tensor) -> Tensor:
        """Every process's rows, in order, for a loss that each then computes in full."""
        return _Gather.apply(rows, self) if self.size > 1 else rows

    def total(self, values: Tensor) -> Tensor:
        return _Total.apply(values) if self.size > 1 else values

    def least(self, value: int) -> int:
        """The processes agree on the host, so that no GPU is waited for."""
        if self.size == 1:
            return value
        values = torch.tensor([value])
        dist.all_reduce(values, dist.ReduceOp.MIN, _host_group())
        return int(values)


@functools.cache
def _host_group() -> Any:
    return dist.new_group(backend="gloo")


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, world: World) -> Tensor:
        ctx.world = world
        gathered = rows.new_empty((world.size * len(rows), *rows.shape[1:]))
        dist.all_gather(list(gathered.tensor_split(world.size)), rows.contiguous())
        return gathered

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # DistributedDataParallel averages the processes' gradients, and these parts have to be summed.
        return gradient.tensor_split(ctx.world.size)[ctx.world.rank] * ctx.world.size, None


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return _all_reduced(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _all_reduced(gradient)


def _all_reduced(values: Tensor) -> Tensor:
    total = values.clone()
    dist.all_reduce(total)
    return total
