"""Decode with Pillow in a torch DataLoader."""

import os
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from audoformer.data.decoding import Source
from audoformer.data.loaders.base import Loader
from audoformer.data.preprocessing import Preprocessing
from audoformer.processes import processes_here

_MAX_WORKERS = 12


class _Squares(Dataset[Tensor]):
    def __init__(self, sources: Sequence[Source], preprocessing: Preprocessing) -> None:
        self.sources = sources
        self.preprocessing = preprocessing

    def __getitem__(self, indices: list[int]) -> Tensor:
        return torch.from_numpy(
            np.stack([self.preprocessing.read_square(self.sources[at]) for at in indices])
        )


def _leave_process_group(_: int) -> None:
    """Ctrl-C and `timeout` signal the whole group, and the trainer needs its workers to finish its step."""
    os.setpgrp()


class TorchLoader(Loader):
    name = "torch"

    def __init__(self, sources: Sequence[Source], preprocessing: Preprocessing, device: torch.device) -> None:
        super().__init__(sources, preprocessing, device)
        on_gpu = device.type == "cuda"
        # On a CPU the model has every core already, and workers would only take turns with it.
        cores = len(os.sched_getaffinity(0)) if on_gpu else 0
        workers = min(_MAX_WORKERS, cores // processes_here())
        self._requested: list[list[int]] = []
        self._loader = DataLoader(
            _Squares(sources, preprocessing),
            sampler=self._requested,
            batch_size=None,
            num_workers=workers,
            persistent_workers=workers > 0,
            worker_init_fn=_leave_process_group,
            pin_memory=on_gpu,
            generator=torch.Generator(),  # or each pass would draw from the caller's random state
        )

    def squares(self, batches: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        self._requested[:] = [indices.tolist() for indices in batches]
        for squares in self._loader:
            yield squares.to(self.device, non_blocking=True), torch.arange(len(squares), device=self.device)
