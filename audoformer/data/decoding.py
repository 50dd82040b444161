"""Decode a file into the picture that a viewer shows."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image, ImageOps

# Pillow can open more, some of it through outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")


class _Item(Protocol):
    def picture(self) -> Image.Image: ...


Source = Path | _Item
"""An image's file, or an item of a `Dataset`."""


@contextmanager
def opened(source: Source) -> Iterator[Image.Image]:
    with Image.open(source, formats=FORMATS) if isinstance(source, Path) else source.picture() as image:
        yield image


def as_shown(image: Image.Image) -> Image.Image:
    """Upright 8-bit RGB, with transparency over white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        # convert() would clip 16-bit grey to white, and floats in 0..1 to black.
        white = 1 if image.mode == "F" else 65535
        image = Image.fromarray(np.rint(np.asarray(image) / white * 255).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
