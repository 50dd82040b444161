"""Read one image: hash it, check it, decode it and resize it, all from one reading of its file."""

import hashlib
import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image, UnidentifiedImageError

from audoformer.data.datasets import ITEM_DIGEST
from audoformer.data.decoding import TOO_LARGE, decoded
from audoformer.data.deep_pixels import WARNING
from audoformer.data.preprocessing import Preprocessing
from audoformer.data.sources import Content, File, Item, Source, content_of, problem_in

LARGEST_FOR_DALI = 2**20
"""The size in bytes of the largest JPEG that is left for DALI to decode."""
_LARGE_JPEG = 2_000_000  # pixels
_LEAST_SIDE = 256

IsCached = Callable[[bytes], bool]
"""Given the SHA-256 of a file, says whether its embeddings are cached, so that it need not be decoded."""


@dataclass(slots=True)
class ImageInfo:
    """What reading an image has shown."""

    content: bytes = b""
    """The SHA-256 of the file, or of the pixels of a dataset's item."""
    digest: bytes = b""
    """The image's identity: its `content`, except that a thumbnail of a dataset's item has the item's."""
    problem: str | None = None
    """Why the image cannot be read, if it cannot."""
    warning: str | None = None
    """What had to be assumed in decoding it, as words that follow "3 images"."""
    label: str | int | None = None
    """The label that a dataset's item came with."""
    pixel_count: int = 0
    """The width times the height of a dataset's item."""
    data_bytes: int = 0
    """How much of the buffer was filled. It is 0 if the image was only checked, or is cached."""
    jpeg_size: tuple[int, int] | None = None
    """The width and height, if the buffer holds a JPEG for DALI and not resized images."""


class ReadImage(NamedTuple):
    """An image as the workers deliver it."""

    row: int
    """Its place among the images that are being read."""
    source: Source
    info: ImageInfo
    data: np.ndarray
    """The resized images one after another, or else the JPEG's bytes."""


def reduced_side_for(preprocessings: Sequence[Preprocessing]) -> int | None:
    """Twice the longest side that is needed, or None if a library's transform has to get the whole image.

    `_LEAST_SIDE` gives the usual model the same pixels with a guide as without one.
    """
    if any(preprocessing.library for preprocessing in preprocessings):
        return None
    return 2 * max([_LEAST_SIDE, *(preprocessing.side for preprocessing in preprocessings)])


@dataclass(frozen=True)
class SingleImageReader:
    """Reads one image into a buffer. It runs in the workers, and never raises for a bad image."""

    preprocessings: Sequence[Preprocessing] = ()
    """The image is resized once for each. With none, it is only checked."""
    item_digest: Callable[[Image.Image], bytes] | None = None
    """How to hash a dataset's item. With None, neither items nor files are hashed."""
    is_cached: IsCached | None = None
    is_for_dali: Callable[[Image.Image, Content], bool] | None = None
    """Says whether a file is to stay a JPEG, for DALI to decode."""
    reduced_side: int | None = None
    """The shortest side that a large JPEG may be reduced to in decoding. With None it is not reduced."""

    @property
    def buffer_bytes(self) -> int:
        resized = sum(3 * preprocessing.side**2 for preprocessing in self.preprocessings)
        return max(resized, LARGEST_FOR_DALI) if self.is_for_dali else resized

    def resized_images_in(self, buffer: np.ndarray) -> list[np.ndarray]:
        """Views of the buffer: a [side, side, 3] array for each preprocessing."""
        views = []
        start = 0
        for preprocessing in self.preprocessings:
            side = preprocessing.side
            stop = start + side * side * 3
            views.append(buffer[start:stop].reshape(side, side, 3))
            start = stop
        return views

    def __call__(self, source: Source, buffer: np.ndarray) -> ImageInfo:
        info = ImageInfo()
        try:
            if isinstance(source, File):
                with content_of(source) as content:
                    self._read_file(content, buffer, info)
            else:
                self._read_item(source, buffer, info)
        except Image.DecompressionBombError:
            info.problem = TOO_LARGE
        except UnidentifiedImageError:
            if str(source).lower().endswith((".heic", ".heif")):
                info.problem = "HEIC is not supported; convert it to JPEG"
            else:
                info.problem = "empty, or not an image"
        except Exception as error:  # Pillow's decoders raise many types for a damaged file
            info.problem = problem_in(error)
        info.label = getattr(source, "label", None)
        return info

    def _read_item(self, item: Item, buffer: np.ndarray, info: ImageInfo) -> None:
        image = item.load()
        if isinstance(image, bytes):
            self._read_file(io.BytesIO(image), buffer, info)
            return
        if self.item_digest:
            info.digest = info.content = self.item_digest(image)
        info.pixel_count = image.width * image.height
        self._resize(image, buffer, info)

    def _read_file(self, content: Content, buffer: np.ndarray, info: ImageInfo) -> None:
        if self.item_digest:
            info.digest = info.content = hashlib.file_digest(content, "sha256").digest()
        if self.is_cached and self.is_cached(info.content):
            return
        with decoded(content) as image:
            if self.is_for_dali and self.is_for_dali(image, content):
                content.seek(0)
                info.data_bytes = content.readinto(buffer.data)
                info.jpeg_size = image.size
                return
            self._choose_scale(image)
            image.load()
            self._resize(image, buffer, info)
            if ITEM_DIGEST in image.info:
                info.digest = bytes.fromhex(image.info[ITEM_DIGEST])

    def _choose_scale(self, image: Image.Image) -> None:
        """A JPEG can be decoded faster at a half, a quarter or an eighth of its size."""
        if not self.preprocessings:
            image.draft(None, (1, 1))  # any damage shows at the smallest scale too
        elif self.reduced_side and image.width * image.height > _LARGE_JPEG:
            # The scale has to divide both sides. A part of a pixel left over would shift the picture.
            scale = min(math.gcd(*image.size, 8), max(min(image.size) // self.reduced_side, 1))
            image.draft(None, (image.width // scale, image.height // scale))

    def _resize(self, image: Image.Image, buffer: np.ndarray, info: ImageInfo) -> None:
        for preprocessing, view in zip(self.preprocessings, self.resized_images_in(buffer), strict=True):
            view[:] = preprocessing.resized(image)
            info.data_bytes += view.size
        info.warning = image.info.get(WARNING)
