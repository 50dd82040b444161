"""Mean losses, speed and data wait over the steps since the last reading."""

import time
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

Item = TypeVar("Item")


class Meter:
    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._reset()

    def _reset(self) -> None:
        self._losses: dict[str, list[Tensor]] = {}
        self._waits: list[tuple[Any, Any]] = []
        self._images = 0
        self._started = time.perf_counter()

    def timing(self, batches: Iterator[Item]) -> Iterator[Item]:
        asked = self._now()
        for batch in batches:
            self._waits.append((asked, self._now()))
            yield batch
            asked = self._now()

    def add(self, losses: dict[str, Tensor], images: int) -> None:
        for name, loss in losses.items():  # a term may come in some steps only
            self._losses.setdefault(name, []).append(loss.detach())
        self._images += images

    def read(self) -> dict[str, float]:
        """Waits for the device."""
        means = torch.stack([torch.stack(terms).mean() for terms in self._losses.values()])
        figures = dict(zip(self._losses, means.tolist(), strict=True))
        seconds = time.perf_counter() - self._started
        waited = sum(
            asked.elapsed_time(got) / 1000 if self._on_gpu else got - asked for asked, got in self._waits
        )
        figures |= {"images_per_second": self._images / seconds, "data_wait": waited / seconds}
        self._reset()
        return figures

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        # The host runs ahead of a GPU, so only the GPU's own clock shows whether it was kept waiting.
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
