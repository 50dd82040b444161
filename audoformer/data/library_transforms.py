"""A library's own transform, for the models whose preprocessing is more than a resize and a crop."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from audoformer.errors import InputError

NOT_PIXELS = "its processor must turn every picture into pixels of one size, and does not."

Transform = Callable[[Image.Image], np.ndarray]
"""From an RGB picture to the model's [channels, height, width] input."""


def processor_named(config: Mapping[str, Any]) -> Any:
    """The `transformers` image processor that this config describes, in its Pillow form if it has one."""
    from transformers.models.auto.image_processing_auto import get_image_processor_class_from_name

    name = config["image_processor_type"].removesuffix("Fast").removesuffix("Pil")
    kind = get_image_processor_class_from_name(f"{name}Pil") or get_image_processor_class_from_name(name)
    return kind.from_dict(dict(config))


def transform_by(processor: Any, channels: int) -> Transform:
    """A `transformers` image processor as a function of one picture."""

    def transform(picture: Image.Image) -> np.ndarray:
        image = picture if channels == 3 else np.asarray(picture.convert("L"))[None]
        pixels = processor(image).get("pixel_values", [None])[0]
        if np.ndim(pixels) != 3:
            raise InputError(NOT_PIXELS)
        return np.asarray(pixels, dtype=np.float32)

    return transform


def normalisation(transform: Transform) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the standard deviation that a transform applies, found from black and white pictures."""
    inputs = [transform(Image.new("RGB", (64, 64), colour)) for colour in ("black", "white")]
    black, white = (values[:, values.shape[1] // 2, values.shape[2] // 2].astype(float) for values in inputs)
    return -black / (white - black), 1 / (white - black)


@functools.cache
def rectangle(library: str) -> list[int] | None:
    """The height and the width that the transform in this JSON gives, if they differ."""
    sides: list[int] | None = json.loads(library).get("rectangle")
    return sides


@functools.cache
def as_bytes(library: str, channels: int) -> Transform:
    """The transform that this JSON describes, less its normalisation, and padded to a square of bytes."""
    described = json.loads(library)
    if described["name"] == "timm":
        from timm.data import create_transform

        theirs = create_transform(**described["config"])
        transform: Transform = lambda picture: theirs(picture).numpy()  # noqa: E731
    else:
        transform = transform_by(processor_named(described["config"]), channels)
    mean, std = normalisation(transform)

    def unnormalised(picture: Image.Image) -> np.ndarray:
        pixels = np.rint(255 * (transform(picture).transpose(1, 2, 0) * std + mean)).clip(0, 255)
        height, width, _ = pixels.shape
        side = max(height, width)
        padding = [(missing // 2, missing - missing // 2) for missing in (side - height, side - width, 0)]
        pixels = np.pad(pixels, padding, "edge")
        return np.broadcast_to(pixels, (side, side, 3)).astype(np.uint8, order="C")

    return unnormalised
