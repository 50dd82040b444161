"""How a picture becomes a model's input: resized to a square, cropped, and normalised."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from audoformer.data.decoding import FORMATS, as_shown

# A strip that is longer than this many times its width is trimmed first, or it would resize to gigabytes.
_MAX_ASPECT = 32


@dataclass(frozen=True)
class Preprocessing:
    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    resize_to: int | None = None
    """The side of the square that the input is cropped from, if it is not 8/7 of the input's."""
    keep_aspect: bool = False
    """Resize the shorter side and cut the longer, where the default squashes both."""
    interpolation: str = "bilinear"
    round_crop: bool = False
    """Place the centre crop as torchvision does, by rounding, where the default rounds down."""

    @property
    def side(self) -> int:
        return self.resize_to or self.image_size * 8 // 7

    @property
    def margin(self) -> int:
        return self.side - self.image_size

    @property
    def is_plain_squash(self) -> bool:
        return not (self.keep_aspect or self.round_crop) and self.interpolation == "bilinear"

    def at_size(self, image_size: int) -> "Preprocessing":
        side = self.resize_to and round(self.resize_to * image_size / self.image_size)
        return replace(self, image_size=image_size, resize_to=side)

    def square(self, image: Image.Image) -> np.ndarray:
        """The picture as [side, side, 3] bytes, whose centre crop is what evaluation sees."""
        image, side = as_shown(image), self.side
        lengths = (side, side)
        if self.keep_aspect:
            shorter = min(image.size)
            left, top = (max(length - _MAX_ASPECT * shorter, 0) // 2 for length in image.size)
            image = image.crop((left, top, image.width - left, image.height - top))
            lengths = (side * image.width // shorter, side * image.height // shorter)
        left, top = (self.crop_start(length) - self.margin // 2 for length in lengths)
        resized = image.resize(lengths, Image.Resampling[self.interpolation.upper()])
        return np.array(resized.crop((left, top, left + side, top + side)))

    def crop_start(self, length: int) -> int:
        spare = length - self.image_size
        return round(spare / 2) if self.round_crop else spare // 2

    def read_square(self, path: Path) -> np.ndarray:
        with Image.open(path, formats=FORMATS) as image:
            return self.square(image)
