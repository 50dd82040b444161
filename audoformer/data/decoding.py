"""Decode a file into the picture that a viewer shows, in bounded memory."""

import ctypes
import io
import re
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from audoformer.data import deep_pixels
from audoformer.data.deep_pixels import DOUBT, STRIP_PIXELS
from audoformer.data.entries import FORMATS
from audoformer.data.sources import Content, File, Source, content_of

MAX_PIXELS = 100_000_000
TOO_LARGE = f"larger than the limit of {MAX_PIXELS // 10**6} megapixels"
# Pillow holds a pixel in four bytes, so this is one of the largest pictures, or six from a good camera.
BYTES_AT_ONCE = 600_000_000
_TAG = ExifTags.Base
_PLAIN_OR_DEFLATED = (1, 8, 32946)  # what tifffile decodes by itself
_HIGH_BYTE_IN_USE = 64  # below it, the values fit 14 bits


class Gate:
    """Makes a worker wait while others hold too many decoded pixels. One alone always passes."""

    def __init__(self, changed: Any, held: Any) -> None:
        """A condition and a number, of the kind that the workers can share."""
        self._changed, self._held = changed, held

    @contextmanager
    def holding(self, pixels: int, bytes_each: int) -> Iterator[None]:
        if pixels > MAX_PIXELS:
            raise Image.DecompressionBombError(TOO_LARGE)
        size = pixels * bytes_each
        with self._changed:
            self._changed.wait_for(lambda: not self._held.value or self._held.value + size <= BYTES_AT_ONCE)
            self._held.value += size
        try:
            yield
        finally:
            with self._changed:
                self._held.value -= size
                self._changed.notify_all()


GATE = Gate(threading.Condition(), ctypes.c_int64())


@contextmanager
def opened(source: Source) -> Iterator[Image.Image]:
    """With 8 bits a channel, and perhaps a `DOUBT`. A file's pixels are freed on leaving.

    Most files are not decoded until their pixels are asked for.
    """
    loaded = content_of(source) if isinstance(source, File) else source.load()
    if isinstance(loaded, Image.Image):
        yield loaded
        return
    content = io.BytesIO(loaded) if isinstance(loaded, bytes) else loaded
    with content, decoded(content) as picture:
        yield picture


@contextmanager
def decoded(content: Content) -> Iterator[Image.Image]:
    if (image := _by_pillow(content)) is None:
        with _by_tifffile(content) as picture:
            yield picture
        return
    deep_colour = re.search(r"RGB[AaX]?;16", str(image.tile[:1])) is not None
    with image, GATE.holding(image.width * image.height, 24 if deep_colour else 4), closing(image):
        picture = _with_low_bytes(image, content) if deep_colour else _with_8_bits(image)
        if image.format == "TIFF" and image.is_animated:
            picture.info.setdefault(DOUBT, "are stacks of pages, of which only the first is read")
        with closing(picture):
            yield picture


def as_shown(image: Image.Image) -> Image.Image:
    """A copy in upright 8-bit RGB, with transparency over white."""
    if image.width * image.height > 2 * STRIP_PIXELS:
        return narrowed(image, shown_size(image)[0], Image.Resampling.NEAREST)
    return _shown(_with_8_bits(image))


def shown_size(image: Image.Image) -> tuple[int, int]:
    return image.size[::-1] if _orientation(image) in (5, 6, 7, 8) else image.size


def narrowed(image: Image.Image, width: int, resample: Image.Resampling) -> Image.Image:
    """`as_shown`, resized to `width` but not in height. It goes by strips, so no whole copy is made."""
    image = _with_8_bits(image)
    orientation, (full_width, height) = _orientation(image), shown_size(image)
    picture, step = Image.new("RGB", (width, height)), max(STRIP_PIXELS // full_width, 1)
    for top in range(0, height, step):
        bottom = min(top + step, height)
        start, stop = (height - bottom, height - top) if orientation in (3, 4, 7, 8) else (top, bottom)
        box = (start, 0, stop, full_width) if orientation in (5, 6, 7, 8) else (0, start, full_width, stop)
        # A strip inherits the orientation, and turns itself.
        picture.paste(_shown(image.crop(box)).resize((width, bottom - top), resample), (0, top))
    if DOUBT in image.info:
        picture.info[DOUBT] = image.info[DOUBT]
    return picture


def _shown(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _orientation(image: Image.Image) -> Any:
    image.load()  # which turns a TIFF upright
    return image.getexif().get(_TAG.Orientation)


def _with_8_bits(image: Image.Image) -> Image.Image:
    """`convert` would clip 16-bit grey to white, and floats from 0 to 1 to black."""
    tags = getattr(image, "tag_v2", {})
    # Pillow takes signed bytes for unsigned ones, and unsigned 32 bits for signed ones.
    stored = {("L", 2, 8): np.int8, ("I", 1, 32): np.uint32}.get(
        (image.mode, tags.get(_TAG.SampleFormat, (1,))[0], tags.get(_TAG.BitsPerSample, (0,))[0])
    )
    if not (stored or image.mode.startswith(("I", "F"))):
        return image
    step = max(STRIP_PIXELS // image.width, 1)
    boxes = [(0, top, image.width, min(top + step, image.height)) for top in range(0, image.height, step)]
    picture = deep_pixels.from_strips(lambda: (np.array(image.crop(box), stored) for box in boxes))
    if tags.get(_TAG.PhotometricInterpretation) == 0:  # white is zero, as in X-rays
        picture = ImageOps.invert(picture)
    picture.info |= {key: value for key, value in image.info.items() if key != "transparency"}
    return picture


def _with_low_bytes(image: Any, file: Content) -> Image.Image:
    """Of 16-bit colour Pillow keeps the high bytes, which leaves a 12-bit camera's picture nearly black."""

    def reading(arguments: Any, low: bool) -> Any:
        if isinstance(arguments, tuple):
            return reading(arguments[0], low), *arguments[1:]
        bands, _, order = arguments.partition(";16")
        return f"{bands.upper()};16{('L' if order == 'B' else 'B') if low else order}"

    def half(low: bool) -> np.ndarray:
        again: Any
        with Image.open(file, formats=FORMATS) as again:
            again.tile = [tile._replace(args=reading(tile.args, low)) for tile in again.tile]
            return np.asarray(again)

    highest = [high for _, high in image.getextrema()]
    may_be_infrared = image.format == "TIFF" and highest[3:] not in ([], [255])
    if max(highest[:3]) >= _HIGH_BYTE_IN_USE and not may_be_infrared:
        return image
    picture = _from_bands(half(low=False).astype(np.uint16) << 8 | half(low=True), image.mode == "RGBA")
    picture.info |= image.info
    return picture


def _from_bands(values: np.ndarray, has_alpha: bool) -> Image.Image:
    """Writers mark any fourth band as alpha, infrared too. Alpha is opaque somewhere, at its type's top."""
    if values.ndim == 2 or values.shape[2] == 3:
        return Image.fromarray(values) if values.dtype == np.uint8 else deep_pixels.from_array(values)
    picture, last = (
        _from_bands(values[..., :3] if values.shape[2] == 4 else values[..., 0], False),
        values[..., -1],
    )
    opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
    if has_alpha and last.max() == opaque:
        picture.putalpha(Image.fromarray((last * (255 / opaque)).clip(0, 255).astype(np.uint8)))
    elif last.min() < last.max():
        doubts = [
            picture.info.get(DOUBT),
            "have a last band that is neither colour nor alpha, and is left out",
        ]
        picture.info[DOUBT] = ", and ".join(filter(None, doubts))
    return picture


def _by_pillow(file: Content) -> Any:
    """None for a TIFF that Pillow cannot read (colour in floats) or misreads (deep colour by planes)."""
    try:
        image = Image.open(file, formats=FORMATS)
    except UnidentifiedImageError:
        file.seek(0)
        if file.read(4) in TiffImagePlugin.PREFIXES:
            return None
        raise
    tags = getattr(image, "tag_v2", {})
    by_planes = (
        tags.get(_TAG.PlanarConfiguration) == 2 and tags.get(_TAG.Compression, 1) in _PLAIN_OR_DEFLATED
    )
    if by_planes and len(bits := tags.get(_TAG.BitsPerSample, ())) > 1 and bits[0] > 8:
        return None
    return image


@contextmanager
def _by_tifffile(file: Content) -> Iterator[Image.Image]:
    import tifffile

    file.seek(0)
    with tifffile.TiffFile(file) as tiff:
        if not tiff.pages:
            raise ValueError("a TIFF that is cut short")
        page = tiff.pages.first
        if (
            page.samplesperpixel > 4
            or page.imagedepth > 1
            or page.photometric == tifffile.PHOTOMETRIC.SEPARATED
        ):
            raise ValueError(f"it has {page.samplesperpixel} channels; save one, or three as RGB")
        with GATE.holding(
            page.imagewidth * page.imagelength, 2 * page.samplesperpixel * page.bitspersample // 8
        ):
            values = np.moveaxis(page.asarray(), 0, 2) if page.axes == "SYX" else page.asarray()
            picture = _from_bands(values, has_alpha=any(page.extrasamples))
            if page.photometric == 0 and page.samplesperpixel == 1:
                picture = ImageOps.invert(picture)
            picture.getexif()[_TAG.Orientation] = int(page.tags.valueof(_TAG.Orientation, 1))
            picture.info["exif"] = picture.getexif().tobytes()
            with closing(picture):
                yield picture
