"""A `Dataset` in memory, written to temporary files so that every loader and cache can serve it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from audoformer.data.decoding import as_shown
from audoformer.data.entries import MAX_IMAGES, Entry
from audoformer.data.preprocessing import Preprocessing
from audoformer.errors import InputError

_ROUNDING = 2  # grey levels by which a normalised tensor may overshoot


@dataclass(frozen=True)
class SpooledDataset:
    entries: list[Entry]

    def __str__(self) -> str:
        return "the dataset"


@contextmanager
def as_files(data: Any, preprocessing: Preprocessing) -> Iterator[Path | SpooledDataset]:
    """A path as it is, and a dataset as files that last as long as the context."""
    if isinstance(data, str | os.PathLike):
        yield Path(data)
        return
    if not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise InputError(f"The data must be a path or a Dataset with a length, not {type(data).__name__}.")
    if not 0 < len(data) <= MAX_IMAGES:
        raise InputError(f"A dataset must have from 1 to {MAX_IMAGES:,} images, not {len(data):,}.")
    names = getattr(data, "classes", None)
    with tempfile.TemporaryDirectory(prefix="audoformer-") as folder:
        entries = []
        for index in range(len(data)):
            item, path = data[index], Path(folder) / f"{index}.png"
            image, label, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
            try:
                _picture(image, preprocessing).save(path, compress_level=1)
                entries.append(Entry(path, _label(label, names)))
            except (ValueError, TypeError, IndexError) as error:
                raise InputError(f"Item {index} of the dataset: {error}") from error
        yield SpooledDataset(entries)


def _label(label: Any, names: Any) -> str | int | None:
    if label is None or isinstance(label, str):
        return label
    number = int(label)
    return str(names[number]) if names is not None and number >= 0 else number


def _picture(image: Any, preprocessing: Preprocessing) -> Image.Image:
    if isinstance(image, Image.Image):
        return as_shown(image)
    if isinstance(image, np.ndarray) and image.dtype == np.uint8:
        return as_shown(Image.fromarray(image))
    if isinstance(image, Tensor) and image.ndim == 3 and image.dtype == torch.uint8:
        return as_shown(Image.fromarray(image.cpu().permute(1, 2, 0).squeeze(2).numpy()))
    if isinstance(image, Tensor) and image.is_floating_point():
        return _from_model_input(image.detach().cpu().float(), preprocessing)
    raise InputError(f"expected a PIL image, an array of bytes or a tensor, not {type(image).__name__}.")


def _from_model_input(image: Tensor, how: Preprocessing) -> Image.Image:
    """The square whose centre crop, normalised, is `image`."""
    expected = (3, how.image_size, how.image_size)
    problem = (
        f"a float tensor must be the model's input, {expected} and normalised by {how.mean} and {how.std}"
    )
    if image.shape != expected:
        raise InputError(f"{problem}, but it is {tuple(image.shape)}. PIL images need no transform.")
    pixels = 255 * (image.permute(1, 2, 0).numpy() * how.std + how.mean)
    if not -_ROUNDING <= pixels.min() <= pixels.max() <= 255 + _ROUNDING:
        raise InputError(f"{problem}, but its values are out of that range. PIL images need no transform.")
    start = how.crop_start(how.side)
    padding = [(start, how.margin - start)] * 2 + [(0, 0)]
    return Image.fromarray(np.pad(pixels.round().clip(0, 255).astype(np.uint8), padding, "reflect"))
