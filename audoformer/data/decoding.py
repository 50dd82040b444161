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
from audoformer.data.deep_pixels import STRIP_PIXELS, WARNING
from audoformer.data.entries import FORMATS
from audoformer.data.sources import Content, File, Source, content_of

MAX_PIXELS = 100_000_000
TOO_LARGE = f"larger than the limit of {MAX_PIXELS // 10**6} megapixels"
# Pillow holds a pixel in four bytes, so this is one of the largest pictures, or six from a good camera.
BYTES_AT_ONCE = 600_000_000
_TAG = ExifTags.Base
_PLAIN_OR_DEFLATED = (1, 8, 32946)  # what tifffile decodes by itself
# EXIF orientations in which the shown rows are stored as columns, and in which they are stored from the last.
_ON_ITS_SIDE = (5, 6, 7, 8)
_LAST_ROW_FIRST = (3, 4, 7, 8)
_HIGH_BYTE_IN_USE = 64  # below it, the values fit 14 bits


class Gate:
    """Bounds memory: a worker waits while others hold too many decoded pixels. One alone always passes."""

    def __init__(self, changed: Any, held: Any) -> None:
        """`changed` is a condition variable and `held` a count of bytes, which the workers can share."""
        self._changed = changed
        self._held = held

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
    """The image of a file or of a dataset's item, with 8 bits a channel. Its pixels are freed on leaving."""
    loaded = content_of(source) if isinstance(source, File) else source.load()
    if isinstance(loaded, Image.Image):
        yield loaded
        return
    content = io.BytesIO(loaded) if isinstance(loaded, bytes) else loaded
    with content, decoded(content) as picture:
        yield picture


@contextmanager
def decoded(content: Content) -> Iterator[Image.Image]:
    """The image in a file's bytes, with 8 bits a channel. Its `info` may hold a `WARNING`.

    Most formats are not decoded until their pixels are asked for, so a JPEG's scale can still be chosen.
    """
    image = _by_pillow(content)
    if image is None:
        with _by_tifffile(content) as picture:
            yield picture
        return
    has_16_bit_colour = re.search(r"RGB[AaX]?;16", str(image.tile[:1])) is not None
    bytes_a_pixel = 24 if has_16_bit_colour else 4
    with image, GATE.holding(image.width * image.height, bytes_a_pixel), closing(image):
        picture = _from_16_bit_colour(image, content) if has_16_bit_colour else _with_8_bits(image)
        if image.format == "TIFF" and image.is_animated:
            picture.info.setdefault(WARNING, "are stacks of pages, of which only the first is read")
        with closing(picture):
            yield picture


def as_shown(image: Image.Image) -> Image.Image:
    """A copy in upright 8-bit RGB, with transparency over white."""
    if image.width * image.height > 2 * STRIP_PIXELS:
        return narrowed(image, shown_size(image)[0], Image.Resampling.NEAREST)
    return _shown(_with_8_bits(image))


def shown_size(image: Image.Image) -> tuple[int, int]:
    """The width and the height once the image is upright."""
    return image.size[::-1] if _orientation(image) in _ON_ITS_SIDE else image.size


def narrowed(image: Image.Image, width: int, resample: Image.Resampling) -> Image.Image:
    """`as_shown`, resized to `width` but not in height. It goes by strips, so no whole copy is made."""
    image = _with_8_bits(image)
    orientation = _orientation(image)
    full_width, height = shown_size(image)
    picture = Image.new("RGB", (width, height))
    step = max(STRIP_PIXELS // full_width, 1)
    for top in range(0, height, step):
        bottom = min(top + step, height)
        start, stop = (height - bottom, height - top) if orientation in _LAST_ROW_FIRST else (top, bottom)
        box = (start, 0, stop, full_width) if orientation in _ON_ITS_SIDE else (0, start, full_width, stop)
        # A strip inherits the orientation, and turns itself.
        picture.paste(_shown(image.crop(box)).resize((width, bottom - top), resample), (0, top))
    if WARNING in image.info:
        picture.info[WARNING] = image.info[WARNING]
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
    """Scale deep grey pixels to 8 bits. Pillow would clip 16 bits to white, and floats below 1 to black."""
    tags = getattr(image, "tag_v2", {})
    # Pillow takes signed bytes for unsigned ones, and unsigned 32 bits for signed ones.
    is_signed = tags.get(_TAG.SampleFormat, (1,))[0] == 2
    bits = tags.get(_TAG.BitsPerSample, (0,))[0]
    stored = {("L", True, 8): np.int8, ("I", False, 32): np.uint32}.get((image.mode, is_signed, bits))
    if not (stored or image.mode.startswith(("I", "F"))):
        return image
    step = max(STRIP_PIXELS // image.width, 1)
    boxes = [(0, top, image.width, min(top + step, image.height)) for top in range(0, image.height, step)]
    picture = deep_pixels.from_strips(lambda: (np.array(image.crop(box), stored) for box in boxes))
    if tags.get(_TAG.PhotometricInterpretation) == 0:  # white is zero, as in X-rays
        picture = ImageOps.invert(picture)
    picture.info |= {key: value for key, value in image.info.items() if key != "transparency"}
    return picture


def _from_16_bit_colour(image: Any, file: Content) -> Image.Image:
    """Pillow keeps only each value's high byte, which leaves a 12-bit camera's picture nearly black.

    Such a picture is decoded twice more, for its high bytes and for its low bytes.
    """
    highest = [high for _, high in image.getextrema()]
    may_be_infrared = image.format == "TIFF" and len(highest) == 4 and highest[3] != 255
    if max(highest[:3]) >= _HIGH_BYTE_IN_USE and not may_be_infrared:
        return image
    values = _bytes_of_16_bits(file, low=False).astype(np.uint16) << 8 | _bytes_of_16_bits(file, low=True)
    picture = _from_bands(values, has_alpha=image.mode == "RGBA")
    picture.info |= image.info
    return picture


def _bytes_of_16_bits(file: Content, low: bool) -> np.ndarray:
    """One byte of each value. Pillow gives the low one if it is told the wrong byte order."""

    def with_byte_order(arguments: Any) -> Any:
        if isinstance(arguments, tuple):  # its first is the raw mode, such as "RGB;16B"
            return with_byte_order(arguments[0]), *arguments[1:]
        bands, _, order = arguments.partition(";16")
        if low:
            order = "L" if order == "B" else "B"
        return f"{bands.upper()};16{order}"

    image: Any
    with Image.open(file, formats=FORMATS) as image:
        image.tile = [tile._replace(args=with_byte_order(tile.args)) for tile in image.tile]
        return np.asarray(image)


def _from_bands(values: np.ndarray, has_alpha: bool) -> Image.Image:
    """A picture from up to four bands.

    Writers mark any last band as alpha, even infrared. It is taken for alpha only if some pixel is opaque.
    """
    if values.ndim == 2 or values.shape[2] == 3:
        return Image.fromarray(values) if values.dtype == np.uint8 else deep_pixels.from_array(values)
    colour = values[..., :3] if values.shape[2] == 4 else values[..., 0]
    picture = _from_bands(colour, has_alpha=False)
    last = values[..., -1]
    opaque = 1 if values.dtype.kind == "f" else np.iinfo(values.dtype).max
    if has_alpha and last.max() == opaque:
        picture.putalpha(Image.fromarray((last * (255 / opaque)).clip(0, 255).astype(np.uint8)))
    elif last.min() < last.max():
        warning = "have a last band that is neither colour nor alpha, and is left out"
        if WARNING in picture.info:
            warning = f"{picture.info[WARNING]}, and {warning}"
        picture.info[WARNING] = warning
    return picture


def _by_pillow(file: Content) -> Any:
    """Open the file, or give None for a TIFF that Pillow refuses (float colour) or misreads (deep planes)."""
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
    bits = tags.get(_TAG.BitsPerSample, ())
    if by_planes and len(bits) > 1 and bits[0] > 8:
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
        bytes_a_pixel = 2 * page.samplesperpixel * page.bitspersample // 8
        with GATE.holding(page.imagewidth * page.imagelength, bytes_a_pixel):
            values = np.moveaxis(page.asarray(), 0, 2) if page.axes == "SYX" else page.asarray()
            picture = _from_bands(values, has_alpha=any(page.extrasamples))
            if page.photometric == 0 and page.samplesperpixel == 1:
                picture = ImageOps.invert(picture)
            picture.getexif()[_TAG.Orientation] = int(page.tags.valueof(_TAG.Orientation, 1))
            picture.info["exif"] = picture.getexif().tobytes()
            with closing(picture):
                yield picture
