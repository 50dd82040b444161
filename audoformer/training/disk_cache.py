"""Cached views on the disk, since each took a pass over the images to compute."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from audoformer.errors import TrainingError
from audoformer.reporting import Reporter
from audoformer.runs.destination import Destination
from audoformer.runtime.processes import Processes

# Raise it when the frozen blocks come to give another state for the same inputs.
_VERSION = 2


def cache_name(facts: Sequence[object], images: Iterable[bytes], tensors: Iterable[Tensor]) -> str:
    """A digest of everything that the result depends on. `images` are their digests, so no file is read."""
    digest = hashlib.sha256(repr((_VERSION, *facts)).encode())
    for content in images:
        digest.update(content)
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()


class DiskCache:
    """Nothing depends on its files: one that is missing or damaged is computed again.

    Only the first process names, reads and writes them, so machines need no disk in common.
    """

    def __init__(self, folder: str | Path, processes: Processes, reporter: Reporter) -> None:
        self._folder = Path(folder).expanduser()
        self._processes = processes
        self._reporter = reporter

    def fill(self, tensor: Tensor, name: Callable[[], str], compute: Callable[[], object]) -> None:
        """From the disk, or by `compute`, which all the processes then call to fill it together."""
        file = self._folder / f"{name()}.safetensors" if self._processes.rank == 0 else None
        if any(self._processes.collect(file is not None and _read(file, tensor))):
            self._processes.send(tensor, 0)
            return
        compute()
        if file is not None:
            self._write(file, tensor)

    def _write(self, file: Path, tensor: Tensor) -> None:
        try:
            destination = Destination(self._folder, "cache", reporter=self._reporter)
            with destination.replacing(file.name) as (partial,):
                save_file({"state": tensor}, partial)
        except (TrainingError, OSError, SafetensorError) as error:
            self._reporter.warn(f"Cannot keep a cache in {self._folder}: {error}")


def _read(file: Path, into: Tensor) -> bool:
    try:
        # A view that has the attention beside the tokens also serves a run that needs only the tokens.
        stored = load_file(file)["state"][:, : into.shape[1]]
    except (OSError, SafetensorError):
        return False
    if stored.shape == into.shape:
        into.copy_(stored)
    return stored.shape == into.shape
