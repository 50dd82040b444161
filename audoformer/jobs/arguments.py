"""What the functions take."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from torch import nn


class Dataset(Protocol):
    """Its items are images, `(image, label)` pairs, or dicts with `image` and `label`."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> object: ...


Location = str | Path
Model = Location | nn.Module | Mapping[str, object]
"""A run folder; a classifier's name, folder or checkpoint file; a live module; or a state dict."""
Data = Location | Sequence[Location] | Dataset
"""A folder, a list, a CSV or an image; several of those; or a `Dataset`."""
Setting = object
"""A value of the type that its setting takes; None leaves the setting out."""
