"""Tensors on disk that took a pass over the images to compute: cached views, and a guide's embeddings."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from audoformer.destination import Destination, Kind, State
from audoformer.reporting import Reporter

# Raise it when the frozen blocks come to give another state for the same inputs.
_VERSION = 1
# A file's name is the digest of what it is to hold, which no other file has.
_CACHE = Kind("cache", lambda _: State.OURS, unrecorded=lambda _: True)


def cache_name(facts: Sequence[object], images: Iterable[bytes], tensors: Iterable[Tensor]) -> str:
    """A digest of everything that the result depends on. `images` are theirs."""
    digest = hashlib.sha256(repr((_VERSION, *facts)).encode())
    for content in images:
        digest.update(content)
    for tensor in tensors:
        digest.update(tensor.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()


class DiskCache:
    """Nothing depends on its files: one that is missing or damaged is computed again."""

    def __init__(self, folder: str | Path) -> None:
        self._folder = Path(folder).expanduser()

    def read(self, name: str, into: Tensor) -> bool:
        try:
            # A view that has the attention beside the tokens also serves a run that needs only the tokens.
            stored = load_file(self._folder / f"{name}.safetensors")["state"][:, : into.shape[1]]
        except (OSError, SafetensorError):
            return False
        if stored.shape == into.shape:
            into.copy_(stored)
        return stored.shape == into.shape

    def write(self, name: str, tensor: Tensor, reporter: Reporter) -> None:
        try:
            destination = Destination(self._folder, _CACHE, reporter=reporter)
            with destination.replacing(f"{name}.safetensors") as (partial,):
                save_file({"state": tensor}, partial)
        except (OSError, SafetensorError) as error:
            reporter.warn(f"Cannot keep a cache in {self._folder}: {error}")
