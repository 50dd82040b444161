"""Decode a file into the picture that a viewer shows."""

import numpy as np
from PIL import Image, ImageOps

# Pillow can open more, some of it through outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")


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
