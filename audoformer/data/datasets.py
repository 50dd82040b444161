"""A `Dataset` in memory, whose items stand where files would."""

import hashlib
import io
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image, PngImagePlugin
from torch import Tensor

from audoformer.data.columns import NO_LABELS
from audoformer.data.dataset_labels import LABEL_KEYS, plain_label
from audoformer.data.decoding import as_shown
from audoformer.data.deep_pixels import from_array
from audoformer.data.entries import MAX_IMAGES
from audoformer.data.preprocessing import Preprocessing
from audoformer.errors import InputError, some_of

_ROUNDING = 2  # grey levels by which a normalised tensor may overshoot
ITEM_DIGEST = "audoformer dataset item"
_STAND_IN = 256
_IMAGE_KEYS = ("image", "img", "pixel_values")


class DatasetItem:
    def __init__(
        self,
        dataset: Any,
        index: int,
        preprocessing: Callable[[], Preprocessing],
        label_key: str | None = None,
    ) -> None:
        """`preprocessing` is asked for only if the item is a tensor of floats."""
        self._dataset = dataset
        self.index = index
        self._preprocessing = preprocessing
        self._label_key = label_key
        self.label: str | int | None = None
        """As the item gives it. Known once the picture has been read."""
        self.pixel_count = 0
        """Known once it has been checked."""

    def __str__(self) -> str:
        return f"Item {self.index} of the dataset"

    def picture(self) -> Image.Image:
        item = self._dataset[self.index]
        if isinstance(item, Mapping):
            keys = _IMAGE_KEYS, [self._label_key] if self._label_key else LABEL_KEYS
            item = [next((item[key] for key in names if key in item), None) for names in keys]
        image, label, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
        self.label = None if self._label_key == NO_LABELS else plain_label(label)
        return _picture(image, self._preprocessing)


def dataset_items(
    dataset: Any, preprocessing: Callable[[], Preprocessing], label_key: str | None = None
) -> list[DatasetItem]:
    if _is_one_image(dataset):
        dataset = [dataset]
    if isinstance(dataset, bytes) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise InputError(f"The data must be a path or a Dataset with a length, not {type(dataset).__name__}.")
    if not 0 < len(dataset) <= MAX_IMAGES:
        raise InputError(f"A dataset must have from 1 to {MAX_IMAGES:,} images, not {len(dataset):,}.")
    if (
        label_key not in (None, NO_LABELS)
        and isinstance(first := dataset[0], Mapping)
        and label_key not in first
    ):
        raise InputError(
            f"--label-column must be one of {some_of(list(map(str, first)))}, not `{label_key}`."
        )
    return [DatasetItem(dataset, index, preprocessing, label_key) for index in range(len(dataset))]


def _is_one_image(data: Any) -> bool:
    if isinstance(data, np.ndarray | Tensor) and data.ndim == 3:  # or else a stack of grey ones
        return data.shape[0] in (1, 3) or data.shape[2] <= 4
    return isinstance(data, Image.Image) or (isinstance(data, np.ndarray | Tensor) and data.ndim == 2)


def item_picture(picture: Image.Image, digest: bytes) -> bytes:
    """A small PNG that stands for a dataset's item where a list needs a file. It has the item's digest."""
    picture.thumbnail((_STAND_IN, _STAND_IN))
    (notes := PngImagePlugin.PngInfo()).add_text(ITEM_DIGEST, digest.hex())
    picture.save(buffer := io.BytesIO(), "PNG", pnginfo=notes)
    return buffer.getvalue()


def pixel_digest(picture: Image.Image) -> bytes:
    return hashlib.sha256(repr(picture.size).encode() + picture.tobytes()).digest()


def _picture(image: Any, preprocessing: Callable[[], Preprocessing]) -> Image.Image:
    if isinstance(image, Image.Image):
        return as_shown(image)
    if isinstance(image, np.ndarray) and image.ndim == 3 and image.shape[0] in (1, 3) and image.shape[2] > 4:
        image = torch.tensor(image)  # channels first, as a processor gives them
    if isinstance(image, np.ndarray) and (image.ndim == 2 or (image.ndim == 3 and image.shape[2] <= 4)):
        values = image[..., 0] if image.shape[2:] == (1,) else image
        return as_shown(Image.fromarray(values) if values.dtype == np.uint8 else from_array(values))
    if isinstance(image, Tensor) and (
        image.ndim == 2 or (image.ndim == 3 and image.shape[0] > 4 >= image.shape[2])
    ):
        return _picture(image.detach().cpu().numpy(), preprocessing)
    if isinstance(image, Tensor) and image.ndim == 3 and image.dtype == torch.uint8:
        return as_shown(Image.fromarray(image.cpu().permute(1, 2, 0).squeeze(2).numpy()))
    if isinstance(image, Tensor) and image.ndim == 3 and image.is_floating_point():
        return _from_floats(image.detach().cpu().float(), preprocessing())
    raise InputError(f"expected a PIL image, an array or a tensor, not {type(image).__name__}.")


def _from_floats(image: Tensor, how: Preprocessing) -> Image.Image:
    """The model's input gives the square that it is the centre of; `ToTensor`'s output, its picture."""
    values = image.permute(1, 2, 0).numpy()
    fits = image.shape == how.input_shape
    pixels = 255 * (values * how.std + how.mean) if fits else values
    unnormalised = not fits or (_is_whole(255 * values) and not _is_whole(pixels))
    if 0 <= values.min() <= values.max() <= 1 and unnormalised:
        return _picture((255 * image).round().byte(), lambda: how)
    problem = (
        f"a float tensor must be a picture from 0 to 1, or the model's input: {how.input_shape} and "
        f"normalised by {how.mean} and {how.std}"
    )
    if not fits:
        raise InputError(f"{problem}, but it is {tuple(image.shape)}. PIL images need no transform.")
    if how.library or not -_ROUNDING <= pixels.min() <= pixels.max() <= 255 + _ROUNDING:
        cause = "this model's processor takes pictures" if how.library else "its values are out of that range"
        raise InputError(f"{problem}, but {cause}. PIL images need no transform.")
    start = how.crop_start(how.side)
    padding = [(start, how.margin - start)] * 2 + [(0, 0)]
    square = np.pad(pixels.round().clip(0, 255).astype(np.uint8), padding, "reflect")
    return Image.fromarray(square.repeat(3 // len(how.mean), axis=2))


def _is_whole(grey_levels: np.ndarray) -> bool:
    return bool(np.abs(grey_levels - grey_levels.round()).max() < 0.01)
