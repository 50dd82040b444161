"""The processes that share a run. Without `torchrun` there is only one."""

import atexit
import functools
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from audoformer.runtime.launch import processes_in_all

# Fewer images than this leave a card idle, and without gradients they take little memory.
_IMAGES_THAT_FILL_A_CARD = 64
_WAIT_FOR_THE_SLOWEST = timedelta(minutes=5)
_ROWS_IN_A_MESSAGE = 256

Value = TypeVar("Value")


@functools.cache
def host_group() -> Any:
    """A gloo group of all the processes, for messages that need not wait for a GPU."""
    group = dist.new_group(backend="gloo", timeout=timedelta(days=1))  # one may have far more shards to read
    atexit.register(_close_host_group)
    return group


def _close_host_group() -> None:
    """Drop the group before Python exits. A gloo thread that frees a tensor later aborts the process."""
    _destroy(host_group())
    host_group.cache_clear()


def _destroy(group: Any = None) -> None:
    if dist.is_initialized():  # the caller may have destroyed them all
        dist.destroy_process_group(group)


@dataclass(frozen=True)
class Processes:
    """This process's device and its place among the others. Every process has to make the same calls.

    `gather` and `total` work on the device and have gradients. The other calls exchange data on the host,
    so that no GPU is waited for.
    """

    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, device: torch.device) -> "Processes":
        """Connect to the other processes, if a launcher has started any."""
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if processes_in_all() > 1 and not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo")
            atexit.register(_destroy)
        return cls(device, dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else cls(device)

    def own(self, count: int) -> range:
        """This process's share of `count` items. Taking turns spreads a run of large files evenly."""
        return range(self.rank, count, self.size)

    def collect(self, value: Value) -> list[Value]:
        """Every process's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, host_group())
        return values

    def merge(self, own: list[Value]) -> list[Value]:
        """A value for every item, from each process's values for its `own` items."""
        shares = self.collect(own)
        return [shares[at % self.size][at // self.size] for at in range(sum(map(len, shares)))]

    def complete(self, rows: Tensor, owners: Tensor) -> None:
        """Each process has filled the rows that `owners` gives to it, and gets those of the others."""
        if self.size == 1:
            return
        for owner in range(self.size):
            for indices in (owners == owner).nonzero()[:, 0].split(_ROWS_IN_A_MESSAGE):
                part = rows[indices]
                self.send(part, owner)
                rows[indices] = part

    def send(self, rows: Tensor, owner: int) -> None:
        """Give every process the `owner`'s values of these rows."""
        if self.size == 1 or not len(rows):
            return
        is_owner = owner == self.rank
        for part in rows.split(_ROWS_IN_A_MESSAGE):
            message = part.cpu().contiguous() if is_owner else torch.empty(part.shape, dtype=part.dtype)
            dist.broadcast(message, owner, host_group())
            if not is_owner:
                part.copy_(message)

    def share(self, indices: Tensor, rows: int) -> tuple[Tensor, Tensor]:
        """This process's `rows` of a batch, padded with repeats, and which of them are real."""
        positions = torch.arange(self.rank * rows, (self.rank + 1) * rows)
        return indices[positions % len(indices)], positions < len(indices)

    def pass_size(self, batch_size: int) -> int:
        """The global batch size for a pass without training, which is raised to keep every card busy."""
        return max(batch_size, min(batch_size, _IMAGES_THAT_FILL_A_CARD) * self.size)

    def gather(self, rows: Tensor) -> Tensor:
        """Every process's rows, in order, for a loss that each then computes in full."""
        return _Gather.apply(rows, self) if self.size > 1 else rows

    def total(self, values: Tensor) -> Tensor:
        """The sum of every process's values."""
        return _Total.apply(values) if self.size > 1 else values

    def barrier(self) -> None:
        self.minimum(0)

    def minimum(self, value: int) -> int:
        """The least of every process's values."""
        if self.size == 1:
            return value
        values = torch.tensor([value])
        dist.all_reduce(values, dist.ReduceOp.MIN, host_group())
        return int(values)

    def all_arrive(self) -> bool:
        """Whether the other processes come to this call too."""
        try:
            dist.monitored_barrier(host_group(), _WAIT_FOR_THE_SLOWEST)
        except RuntimeError:
            return False
        return True


ALONE = Processes(torch.device("cpu"))
"""A process that shares no work, whatever others there are."""


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, processes: Processes) -> Tensor:
        ctx.processes = processes
        gathered = rows.new_empty((processes.size * len(rows), *rows.shape[1:]))
        dist.all_gather(list(gathered.tensor_split(processes.size)), rows.contiguous())
        return gathered

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # DistributedDataParallel averages the processes' gradients, and these parts have to be summed.
        return gradient.tensor_split(ctx.processes.size)[ctx.processes.rank] * ctx.processes.size, None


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
