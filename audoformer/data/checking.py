"""Read every file before any work starts, so that all the bad ones are named at once."""

import hashlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from PIL import Image, UnidentifiedImageError

from audoformer.data.decoding import FORMATS
from audoformer.errors import InputError
from audoformer.reporting import Reporter

MAX_PIXELS = 100_000_000
_TOO_LARGE = f"larger than the limit of {MAX_PIXELS // 10**6} megapixels"
_FILES_IN_FLIGHT = 256

Result = TypeVar("Result")


def map_files(read: Callable[[Path], Result], paths: Sequence[Path]) -> Iterator[Result]:
    """`map` on threads, a bounded number of files at a time."""
    with ThreadPoolExecutor() as pool:
        for start in range(0, len(paths), _FILES_IN_FLIGHT):
            yield from pool.map(read, paths[start : start + _FILES_IN_FLIGHT])


def readable_in_content_order(
    paths: Sequence[Path], skip_bad: bool, reporter: Reporter
) -> list[tuple[bytes, int]]:
    """A digest of each readable file's bytes, and its position, sorted by the digest.

    Paths carry labels. Training on this order is what makes its result independent of them.
    """
    good, problems = [], []
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        outcomes = reporter.track(map_files(_digest_or_problem, paths), "Checking images", len(paths))
        for position, outcome in enumerate(outcomes):
            if isinstance(outcome, bytes):
                good.append((outcome, position))
            else:
                problems.append(f"{paths[position]}: {outcome}")
    if not good:
        raise InputError(f"None of the {len(paths):,} images can be read:\n  " + "\n  ".join(problems[:20]))
    if problems and not skip_bad:
        raise InputError(
            f"{len(problems):,} of {len(paths):,} images cannot be read (--skip-bad leaves them out):\n  "
            + "\n  ".join(problems)
        )
    for problem in problems:
        reporter.warn(f"Skipped {problem}")
    return sorted(good)


def content_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _digest_or_problem(path: Path) -> bytes | str:
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                return _TOO_LARGE
            image.draft(None, (1, 1))  # a JPEG shows its damage at an eighth of the size too
            image.load()
        return content_digest(path)
    except Image.DecompressionBombError:
        return _TOO_LARGE
    except UnidentifiedImageError:
        is_heic = path.suffix.lower() in (".heic", ".heif")
        return "HEIC is not supported; convert it to JPEG" if is_heic else "empty, or not an image"
    except Exception as error:  # Pillow's decoders raise many types for a damaged file
        return getattr(error, "strerror", None) or str(error)
