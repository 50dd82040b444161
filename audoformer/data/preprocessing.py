"""How a picture becomes a model's input: resized to a square, cropped, and normalised."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np
from PIL import Image

from audoformer.data import library_transforms
from audoformer.data.decoding import as_shown, narrowed, shown_size
from audoformer.errors import InputError

# A strip that is longer than this many times its width is trimmed first, or it would resize to gigabytes.
_MAX_ASPECT = 32
# Above this many pixels, a picture is resized in strips, so that it is never copied whole.
_LARGE = 2**22


@dataclass(frozen=True)
class Preprocessing:
    """The steps from a picture to one model's input."""

    image_size: int
    """The side of the input, or the longer one of a rectangle."""
    mean: tuple[float, ...]
    std: tuple[float, ...]
    """Both have a value for each channel: three, or one for a model of grey pictures."""
    resize_to: int | None = None
    """The side of the square that the input is cropped from, if it is not 8/7 of the input's."""
    keep_aspect: bool = False
    """Resize the shorter side and cut the longer, where the default squashes both."""
    interpolation: str = "bilinear"
    round_crop: bool = False
    """Place the centre crop as torchvision does, by rounding, where the default rounds down."""
    library: str | None = field(default=None, repr=False)
    """A library's own transform, as JSON, where it does more than resize and crop a square."""

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """The channels, the height and the width."""
        rectangle = library_transforms.rectangle(self.library) if self.library else None
        height, width = rectangle or (self.image_size, self.image_size)
        return len(self.mean), height, width

    @property
    def window(self) -> tuple[slice, slice]:
        """The crop's rows and columns that are the input. A rectangle lies in the middle."""
        rows, columns = (
            slice((self.image_size - length) // 2, (self.image_size + length) // 2)
            for length in self.input_shape[1:]
        )
        return rows, columns

    @property
    def is_square(self) -> bool:
        return self.input_shape[1] == self.input_shape[2]

    @property
    def side(self) -> int:
        """The side of the resized image, which the input is cropped from."""
        return self.resize_to or self.image_size * 8 // 7

    @property
    def margin(self) -> int:
        """By how many pixels a random crop can move."""
        return self.side - self.image_size

    @property
    def is_plain_resize(self) -> bool:
        """Whether it only resizes and crops a colour picture, with a filter that DALI has too."""
        usual = self.interpolation in ("bilinear", "bicubic", "lanczos")
        return usual and self.library is None and len(self.mean) == 3

    def in_words(self) -> str:
        _, height, width = self.input_shape
        if self.library:
            resize = f"prepared by {json.loads(self.library)['name']} at {width} x {height}"
        elif self.keep_aspect:
            resize = f"resized to {self.side} on the shorter side and cropped to {width} x {height}"
        else:
            resize = f"squashed to {self.side} x {self.side}"
            if self.margin:
                resize += f" and cropped to {width} x {height}"
        mean, std = (",".join(f"{value:.4g}" for value in part) for part in (self.mean, self.std))
        return f"{resize}, with mean {mean} and std {std}"

    def by_library(self, name: str, config: Mapping[str, Any], shape: Sequence[int]) -> "Preprocessing":
        """A copy that leaves the resizing to a library's transform, which gives this height and width."""
        rectangle = {"rectangle": list(shape)} if shape[0] != shape[1] else {}
        library = json.dumps({"name": name, "config": config} | rectangle)
        return replace(self, image_size=max(shape), resize_to=max(shape), keep_aspect=False, library=library)

    def at_shape(self, size: int | Sequence[int]) -> "Preprocessing":
        """A copy for one side, or for a height and a width. A rectangle is resized as timm does it."""
        height, width = (size, size) if isinstance(size, int) else size
        if height == width:
            return self.at_size(height)
        config: dict[str, Any] = {"input_size": (3, height, width), "interpolation": self.interpolation}
        config |= {"crop_pct": self.image_size / self.side}
        config |= {"crop_mode": "center" if self.keep_aspect else "squash"}
        return self.by_library("timm", config, (height, width))

    def resizing(self, resize: str | None, round_crop: bool = True) -> "Preprocessing":
        """A copy that obeys --resize: "squash" keeps the whole picture, and "crop" its proportions."""
        if resize is None or (resize == "crop" and self.keep_aspect):
            return self
        if self.library and json.loads(self.library)["name"] != "timm":
            raise InputError(
                "This model's processor does more than resize a square, so --resize cannot apply."
            )
        how = replace(self, resize_to=self.image_size, keep_aspect=False, library=None)
        if resize == "crop":
            side = self.side if self.margin else self.image_size * 8 // 7
            how = replace(how, resize_to=side, keep_aspect=True, round_crop=round_crop)
        return how.at_shape(self.input_shape[1:])

    def with_channels(self, channels: int) -> "Preprocessing":
        """A copy for so many channels. A grey model takes the mean of the colours' statistics."""
        if channels not in (1, 3):
            raise InputError(f"it takes {channels} channels, and pictures have one or three.")
        mean, std = (
            part if len(part) == channels else (fmean(part),) * channels for part in (self.mean, self.std)
        )
        return replace(self, mean=mean, std=std)

    def stating(
        self, mean: Sequence[float] | None = None, std: Sequence[float] | None = None
    ) -> "Preprocessing":
        """A copy with this `mean` and this `std`. One that is None stays as it is."""
        stated = replace(self, mean=tuple(mean or self.mean), std=tuple(std or self.std))
        return stated.with_channels(len(self.mean))

    def at_size(self, image_size: int) -> "Preprocessing":
        """A copy for another --image-size, with a margin in proportion."""
        if image_size != self.image_size and not self.is_square:
            _, height, width = self.input_shape
            raise InputError(
                f"This model takes {width} x {height} pixels, and --image-size cannot change that."
            )
        side = self.resize_to and round(self.resize_to * image_size / self.image_size)
        return replace(self, image_size=image_size, resize_to=side)

    def resized(self, image: Image.Image) -> np.ndarray:
        """The image as [side, side, 3] bytes. Training crops it at random, and evaluation at its centre."""
        resample = Image.Resampling[self.interpolation.upper()]
        if self.library:
            transform = library_transforms.as_bytes(self.library, len(self.mean))
            image = Image.fromarray(transform(as_shown(image)))

        width, height = shown_size(image)
        longest = _MAX_ASPECT * min(width, height)
        if self.keep_aspect and max(width, height) > longest + 1:
            trim_x = max(width - longest, 0) // 2
            trim_y = max(height - longest, 0) // 2
            image = as_shown(image).crop((trim_x, trim_y, width - trim_x, height - trim_y))
            new_width, new_height = self.resized_lengths(*image.size)
        else:
            new_width, new_height = self.resized_lengths(width, height)
            is_large = width * height > _LARGE and width > new_width
            image = narrowed(image, new_width, resample) if is_large else as_shown(image)

        if len(self.mean) == 1:
            image = image.convert("L")
        image = image.resize((new_width, new_height), resample)
        left = self.square_offset(new_width)
        top = self.square_offset(new_height)
        return np.array(image.crop((left, top, left + self.side, top + self.side)).convert("RGB"))

    def resized_lengths(self, width: int, height: int) -> tuple[int, int]:
        """What a picture is resized to, before the square is cut from its centre."""
        if not self.keep_aspect:
            return self.side, self.side
        return self.side * width // min(width, height), self.side * height // min(width, height)

    def square_offset(self, length: int) -> int:
        """Where the square of `side` pixels starts, along a resized picture's side of this `length`.

        That square is what `resized` keeps. It is the model's centre crop with the margin around it.
        """
        return self.centre_crop_offset(length) - self.margin // 2

    def centre_crop_offset(self, length: int) -> int:
        """Where the model's crop of `image_size` pixels starts, along a resized side of this `length`."""
        spare = length - self.image_size
        return round(spare / 2) if self.round_crop else spare // 2

    def model_input(self, image: Image.Image) -> np.ndarray:
        """The picture's normalised centre crop, as [channels, height, width]."""
        centre = slice(self.margin // 2, self.margin // 2 + self.image_size)
        pixels = self.resized(image)[centre, centre, : len(self.mean)][self.window] / 255
        return ((pixels - self.mean) / self.std).transpose(2, 0, 1).astype(np.float32, order="C")
