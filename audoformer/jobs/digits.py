"""The demo's two domains: digits printed in matplotlib's fonts, and scikit-learn's handwritten digits."""

import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from audoformer.runs.destination import Destination
from audoformer.runtime.launch import is_writer

_SIDE = 64
_INK_HEIGHT = 52
_PRINTS_PER_FONT = 5
# The others that matplotlib ships hold symbols where the digits would be.
_FONT_PATTERNS = (
    "DejaVuSans-*",
    "DejaVuSans.*",
    "DejaVuSansMono*",
    "DejaVuSerif-*",
    "DejaVuSerif.*",
    "STIXGeneral*",
)


def write_digits(folder: Path) -> tuple[Path, Path]:
    """Write both sets as class folders, and return the printed one and the handwritten one."""
    printed, handwritten = folder / "printed", folder / "handwritten"
    files = {}
    for root, digits in ((printed, _printed()), (handwritten, _handwritten())):
        for number, (digit, ink) in enumerate(digits):
            page = Image.new("L", (_SIDE, _SIDE))
            page.paste(ink, ((_SIDE - ink.width) // 2, (_SIDE - ink.height) // 2))
            page.save(buffer := io.BytesIO(), "PNG")
            files[f"{root.name}/{digit}/{number:04}.png"] = buffer.getvalue()
    destination = Destination(folder, "demo")
    destination.require(files)
    there = {name: (folder / name).read_bytes() for name in files if (folder / name).exists()}
    if is_writer() and there != files:
        destination.write({name: png for name, png in files.items() if there.get(name) != png})
    return printed, handwritten


def _printed() -> Iterator[tuple[int, Image.Image]]:
    import matplotlib

    random = np.random.default_rng(0)
    fonts = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
    for file in sorted(file for pattern in _FONT_PATTERNS for file in fonts.glob(pattern)):
        font = ImageFont.truetype(file, _SIDE)
        for digit in np.repeat(np.arange(10), _PRINTS_PER_FONT).tolist():
            ink = Image.new("L", (2 * _SIDE, 2 * _SIDE))
            stroke = int(random.integers(0, 3))
            ImageDraw.Draw(ink).text((_SIDE, _SIDE), str(digit), 255, font, "mm", stroke_width=stroke)
            ink = ink.rotate(random.uniform(-12, 12), Image.Resampling.BILINEAR)
            ink = ink.crop(ink.getbbox())
            scale = _INK_HEIGHT * random.uniform(0.85, 1.0) / ink.height
            yield digit, ink.resize((round(ink.width * scale), round(ink.height * scale)))


def _handwritten() -> Iterator[tuple[int, Image.Image]]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    for digit, counts in zip(digits.target.tolist(), digits.images, strict=True):
        ink = Image.fromarray((counts * 255 / 16).astype(np.uint8))
        yield digit, ink.resize((_INK_HEIGHT, _INK_HEIGHT), Image.Resampling.BICUBIC)
