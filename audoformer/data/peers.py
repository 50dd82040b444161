"""How the processes of a run share work on the host, where no GPU is waited for."""

import functools
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Value = TypeVar("Value")

_ROWS_IN_A_MESSAGE = 256


@dataclass(frozen=True)
class Peers:
    """Every process has to make the same calls. The default is a process on its own."""

    rank: int = 0
    size: int = 1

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
        """A value for every item, from each process's values for its `own`."""
        shares = self.collect(own)
        return [shares[at % self.size][at // self.size] for at in range(sum(map(len, shares)))]

    def complete(self, rows: Tensor) -> None:
        """Each process has filled its `own` rows, and gets those of the others."""
        for owner in range(self.size):
            self.send(rows[owner :: self.size], owner)

    def send(self, rows: Tensor, owner: int) -> None:
        """Give every process the `owner`'s values of these rows."""
        for part in rows.split(_ROWS_IN_A_MESSAGE) if self.size > 1 and len(rows) else ():
            owns = owner == self.rank
            message = part.cpu().contiguous() if owns else torch.empty(part.shape, dtype=part.dtype)
            dist.broadcast(message, owner, host_group())
            if not owns:
                part.copy_(message)


ALONE = Peers()


@functools.cache
def host_group() -> Any:
    return dist.new_group(backend="gloo")
