"""Images in memory: a `Dataset`, a list, an array or one image. Their items stand where files would."""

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
from audoformer.data.decoding import as_shown, opened
from audoformer.data.deep_pixels import from_array
from audoformer.data.entries import MAX_IMAGES
from audoformer.data.preprocessing import Preprocessing
from audoformer.errors import InputError, some_of

ITEM_DIGEST = "audoformer dataset item"
"""The key, in a thumbnail's PNG text, of the digest of the item that it shows."""
_THUMBNAIL_SIDE = 256
_ROUNDING = 2  # grey levels by which a normalised tensor may overshoot
_IMAGE_KEYS = ("image", "img", "pixel_values")
_MOST_CHANNELS = 4
_FileInMemory = bytes | bytearray | io.BytesIO


class DatasetItem:
    """One item of a dataset, which is fetched only when it is read."""

    def __init__(
        self,
        dataset: Any,
        index: int,
        preprocessing: Callable[[], Preprocessing],
        label_key: str | None = None,
    ) -> None:
        """`preprocessing` is called only if the item is a tensor of floats."""
        self._dataset = dataset
        self.index = index
        self._preprocessing = preprocessing
        self._label_key = label_key
        self.label: str | int | None = None
        """The label as the item gives it. It is known once the item has been loaded."""
        self.pixel_count = 0

    def __str__(self) -> str:
        return f"Item {self.index} of the dataset"

    def load(self) -> Image.Image | bytes:
        """The image in 8-bit RGB, or the bytes of its file."""
        image, label = self._image_and_label(self._dataset[self.index])
        self.label = None if self._label_key == NO_LABELS else plain_label(label)
        if isinstance(image, _FileInMemory):
            return image.getvalue() if isinstance(image, io.BytesIO) else bytes(image)
        return _as_picture(image, self._preprocessing)

    def picture(self) -> Image.Image:
        """The image in 8-bit RGB, in whatever form the item has it."""
        with opened(self) as image:
            return as_shown(image)

    def _image_and_label(self, item: Any) -> tuple[Any, Any]:
        if isinstance(item, Mapping):
            label_keys = [self._label_key] if self._label_key else LABEL_KEYS
            image = next((item[key] for key in _IMAGE_KEYS if key in item), None)
            return image, next((item[key] for key in label_keys if key in item), None)
        if isinstance(item, tuple | list):
            return item[0], item[1] if len(item) > 1 else None
        return item, None


def dataset_items(
    dataset: Any, preprocessing: Callable[[], Preprocessing], label_key: str | None = None
) -> list[DatasetItem]:
    if _is_one_image(dataset):
        dataset = [dataset]
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise InputError(f"The data must be a path or a Dataset with a length, not {type(dataset).__name__}.")
    if not 0 < len(dataset) <= MAX_IMAGES:
        raise InputError(f"A dataset must have from 1 to {MAX_IMAGES:,} images, not {len(dataset):,}.")
    if label_key not in (None, NO_LABELS):
        first = dataset[0]
        if isinstance(first, Mapping) and label_key not in first:
            keys = some_of(list(map(str, first)))
            raise InputError(f"--label-column must be one of {keys}, not `{label_key}`.")
    return [DatasetItem(dataset, index, preprocessing, label_key) for index in range(len(dataset))]


def item_picture(picture: Image.Image, digest: bytes) -> bytes:
    """A PNG thumbnail that stands for an item where a list needs a file. It holds the item's digest."""
    picture.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    text = PngImagePlugin.PngInfo()
    text.add_text(ITEM_DIGEST, digest.hex())
    file = io.BytesIO()
    picture.save(file, "PNG", pnginfo=text)
    return file.getvalue()


def pixel_digest(picture: Image.Image) -> bytes:
    return hashlib.sha256(repr(picture.size).encode() + picture.tobytes()).digest()


def _is_one_image(data: Any) -> bool:
    if not isinstance(data, np.ndarray | Tensor):
        return isinstance(data, Image.Image | _FileInMemory)
    if data.ndim == 3:  # one image with its channels first or last, or else a stack of grey images
        return data.shape[0] in (1, 3) or data.shape[2] <= _MOST_CHANNELS
    return data.ndim == 2


def _as_picture(image: Any, preprocessing: Callable[[], Preprocessing]) -> Image.Image:
    """Arrays usually have their channels last and tensors first, but either may come the other way."""
    if isinstance(image, Image.Image):
        return as_shown(image)
    if isinstance(image, np.ndarray) and image.ndim in (2, 3):
        if image.ndim == 2 or image.shape[2] <= _MOST_CHANNELS:
            return _from_channels_last(image)
        if image.shape[0] in (1, 3):
            return _as_picture(torch.tensor(image), preprocessing)
    if isinstance(image, Tensor) and image.ndim in (2, 3):
        image = image.detach().cpu()
        if image.ndim == 2 or image.shape[2] <= _MOST_CHANNELS < image.shape[0]:
            return _from_channels_last(image.numpy())
        if image.dtype == torch.uint8:
            return _from_channels_last(image.permute(1, 2, 0).numpy())
        if image.is_floating_point():
            return _from_floats(image.float(), preprocessing())
    raise InputError(f"expected a PIL image, an array or a tensor, not {type(image).__name__}.")


def _from_channels_last(values: np.ndarray) -> Image.Image:
    if values.shape[2:] == (1,):
        values = values[..., 0]
    return as_shown(Image.fromarray(values) if values.dtype == np.uint8 else from_array(values))


def _from_floats(image: Tensor, preprocessing: Preprocessing) -> Image.Image:
    """The picture behind a tensor of floats, which is `ToTensor`'s output or the model's normalised input."""
    values = image.permute(1, 2, 0).numpy()
    has_input_shape = image.shape == preprocessing.input_shape
    is_unnormalised = bool(values.min() >= 0 and values.max() <= 1)
    if has_input_shape:
        pixels = 255 * (values * preprocessing.std + preprocessing.mean)
        # Either reading may fit the range. The right one gives whole grey levels.
        is_unnormalised = is_unnormalised and _is_whole(255 * values) and not _is_whole(pixels)
    if is_unnormalised:
        return _from_channels_last((255 * values).round().astype(np.uint8))

    if not has_input_shape:
        cause = f"it is {tuple(image.shape)}"
    elif preprocessing.library:
        cause = "this model's processor takes pictures"
    elif not -_ROUNDING <= pixels.min() <= pixels.max() <= 255 + _ROUNDING:
        cause = "its values are out of that range"
    else:
        return _with_margin(pixels.round().clip(0, 255).astype(np.uint8), preprocessing)
    raise InputError(
        f"a float tensor must be a picture from 0 to 1, or the model's input: {preprocessing.input_shape} "
        f"and normalised by {preprocessing.mean} and {preprocessing.std}, but {cause}. "
        "PIL images need no transform."
    )


def _with_margin(crop: np.ndarray, preprocessing: Preprocessing) -> Image.Image:
    """A picture that needs no resizing, and whose centre crop is exactly `crop`."""
    before = preprocessing.centre_crop_offset(preprocessing.side)
    after = preprocessing.margin - before
    padded = np.pad(crop, [(before, after), (before, after), (0, 0)], "reflect")
    return Image.fromarray(padded.repeat(3 // len(preprocessing.mean), axis=2))


def _is_whole(grey_levels: np.ndarray) -> bool:
    return bool(np.abs(grey_levels - grey_levels.round()).max() < 0.01)
