"""Read every image before any work starts, so that all the bad ones are named at once."""

import hashlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image, UnidentifiedImageError

from audoformer.data.datasets import ITEM_DIGEST, pixel_digest
from audoformer.data.decoding import MAX_PIXELS, Source, opened
from audoformer.data.deep_pixels import DOUBT
from audoformer.data.preprocessing import Preprocessing
from audoformer.errors import InputError, some_of
from audoformer.reporting import Reporter

_TOO_LARGE = f"larger than the limit of {MAX_PIXELS // 10**6} megapixels"
_FILES_IN_FLIGHT = 256

Item = TypeVar("Item")
Result = TypeVar("Result")
Squares = Mapping[Preprocessing, np.ndarray]
"""For each preprocessing, [N, side, side, 3] bytes."""


def map_files(
    read: Callable[[Item], Result], items: Sequence[Item], threads: bool = True
) -> Iterator[Result]:
    """`map` on threads, a bounded number of files at a time. A `Dataset` may not bear `threads`."""
    if not threads:
        yield from map(read, items)
        return
    with ThreadPoolExecutor() as pool:
        for start in range(0, len(items), _FILES_IN_FLIGHT):
            yield from pool.map(read, items[start : start + _FILES_IN_FLIGHT])


def are_files(sources: Sequence[Source]) -> bool:
    return all(isinstance(source, Path) for source in sources)


def readable_in_content_order(
    sources: Sequence[Source],
    skip_bad: bool,
    reporter: Reporter,
    squares: Squares | None = None,
    digest_of: Callable[[Image.Image], bytes] = pixel_digest,
) -> list[tuple[bytes, int]]:
    """A digest of each readable image, and its position, sorted by the digest. `squares` get the pictures.

    Paths carry labels. Training on this order is what makes its result independent of them.
    """

    doubts: dict[str, list[str]] = {}

    def examine(position: int) -> bytes | str:
        rows = {how: whole[position] for how, whole in (squares or {}).items()}
        return _digest_or_problem(sources[position], rows, digest_of, doubts)

    good, problems = [], []
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        outcomes = map_files(examine, range(len(sources)), are_files(sources))
        for position, outcome in enumerate(reporter.track(outcomes, "Reading images", len(sources))):
            if isinstance(outcome, bytes):
                good.append((outcome, position))
            else:
                problems.append(f"{sources[position]}: {outcome}")
    if not good:
        raise InputError(f"None of the {len(sources):,} images can be read:\n  " + "\n  ".join(problems[:20]))
    if problems and not skip_bad:
        raise InputError(
            f"{len(problems):,} of {len(sources):,} images cannot be read (--skip-bad leaves them out):\n  "
            + "\n  ".join(problems)
        )
    for problem in problems:
        reporter.warn(f"Skipped {problem}")
    for doubt, names in sorted(doubts.items()):
        reporter.warn(f"{len(names):,} images {doubt}: {some_of(sorted(names), 3)}.")
    return sorted(good)


def content_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _digest_or_problem(
    source: Source, rows: Squares, digest_of: Callable[[Image.Image], bytes], doubts: dict[str, list[str]]
) -> bytes | str:
    def keep(picture: Image.Image) -> None:
        if DOUBT in picture.info:
            doubts.setdefault(picture.info[DOUBT], []).append(str(source))
        for how, row in rows.items():
            row[:] = how.square(picture)

    try:
        if not isinstance(source, Path):
            keep(picture := source.picture())
            return digest_of(picture)
        with opened(source) as image:
            if not rows:
                image.draft(None, (1, 1))  # a JPEG shows its damage at an eighth of the size too
            image.load()
            keep(image)
            if ITEM_DIGEST in image.info:
                return bytes.fromhex(image.info[ITEM_DIGEST])
        return content_digest(source)
    except Image.DecompressionBombError:
        return _TOO_LARGE
    except UnidentifiedImageError:
        is_heic = str(source).lower().endswith((".heic", ".heif"))
        return "HEIC is not supported; convert it to JPEG" if is_heic else "empty, or not an image"
    except Exception as error:  # Pillow's decoders raise many types for a damaged file
        return getattr(error, "strerror", None) or str(error)
