"""Copies between the host and the device that do not make the host wait."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

Tag = TypeVar("Tag")


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    # A copy from pageable memory makes the host wait for the stream.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def to_host(results: Iterable[tuple[Tag, Tensor]]) -> Iterator[tuple[Tag, Tensor]]:
    """The same pairs in the same order, with each tensor on the host.

    A card's result is given out once its copy has arrived. The host waits only after the last result has been
    asked for, so the card always has work queued.
    """
    in_flight: deque[tuple[torch.cuda.Event, Tag, Tensor]] = deque()
    for tag, tensor in results:
        if not tensor.is_cuda:
            yield tag, tensor.cpu()
            continue
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
        arrival = torch.cuda.Event()
        arrival.record(torch.cuda.current_stream(tensor.device))
        in_flight.append((arrival, tag, copy))
        while in_flight and in_flight[0][0].query():
            yield in_flight.popleft()[1:]
    for arrival, tag, copy in in_flight:
        arrival.synchronize()
        yield tag, copy
