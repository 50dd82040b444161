"""Decode a file into the picture that a viewer shows."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

# Pillow can open more, some of it through outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")


def square_side(image_size: int) -> int:
    """Images are squashed to a square of this side, and the model's input is cropped from it."""
    return image_size * 8 // 7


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


def squash(image: Image.Image, side: int) -> np.ndarray:
    """The picture as a [side, side, 3] array of bytes."""
    return np.array(as_shown(image).resize((side, side), Image.Resampling.BILINEAR))


def read_square(path: Path, side: int) -> np.ndarray:
    with Image.open(path, formats=FORMATS) as image:
        return squash(image, side)
