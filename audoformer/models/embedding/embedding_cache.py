"""Embeddings on the disk, by the content of their images, so that no image is encoded twice.

A pass appends to a file of its own, so a kill loses no finished batch and runs need no lock. Nothing depends
on the files: a row that is missing or damaged is computed again.
"""

import os
import secrets
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from audoformer.data.single_image import ImageInfo
from audoformer.reporting import Reporter

_SUFFIX = ".embeddings"
_MOST_BYTES = 2**31
_WORTH_MAPPING = 2**24  # a mapping holds a file descriptor, and small files can be thousands
_KEPT_SECONDS = 24 * 3600  # whatever their size, for a pass that is to be resumed


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "audoformer"


class EmbeddingCache:
    """A file starts with its own name, which shows that we wrote it. Rows of one size follow."""

    def __init__(self, folder: Path, encoder: str, width: int, reporter: Reporter) -> None:
        """`encoder` is a digest of all that the embeddings depend on, but for the image."""
        self._row = np.dtype(
            [("content", "V32"), ("remarked", "<u4"), ("embedding", "<f4", width), ("crc", "<u4")]
        )
        self._file: Path | None = folder / f"{encoder}-{secrets.token_hex(8)}{_SUFFIX}"
        self._reporter = reporter
        self._tables: list[np.ndarray] = []
        self._places: dict[bytes, tuple[int, int]] = {}
        with suppress(OSError):
            for file in sorted(folder.glob(f"{encoder}-*{_SUFFIX}"), key=os.path.getmtime):
                with suppress(OSError, ValueError):
                    self._open(file)
            if folder == default_folder():
                _prune(folder)

    def _open(self, file: Path) -> None:
        size, start = file.stat().st_size, len(file.name)
        count = (size - start) // self._row.itemsize
        if size > _WORTH_MAPPING:
            table = np.memmap(file, self._row, "r", start, count).view(np.ndarray)
        else:
            table = np.fromfile(file, self._row, count, offset=start)
        self._places.update(
            (content, (len(self._tables), at)) for at, content in enumerate(table["content"].tolist())
        )
        self._tables.append(table)

    def embedding(self, content: bytes) -> np.ndarray | None:
        return None if (row := self._sound_row(content)) is None else row["embedding"]

    def spares_decoding(self, content: bytes) -> bool:
        """Not where decoding has something to tell of the image."""
        return (row := self._sound_row(content)) is not None and not row["remarked"]

    def _sound_row(self, content: bytes) -> np.ndarray | None:
        if content not in self._places:
            return None
        table, at = self._places[content]
        row: np.ndarray = self._tables[table][at]
        return row if _checksum(row) == row["crc"] else None

    def add(self, findings: Sequence[ImageInfo], embeddings: np.ndarray) -> None:
        if (file := self._file) is None:
            return
        rows = np.zeros(len(findings), self._row)
        rows["content"], rows["embedding"] = [found.content for found in findings], embeddings
        rows["remarked"] = [bool(found.warning) or found.digest != found.content for found in findings]
        rows["crc"] = list(map(_checksum, rows))
        sound = np.isfinite(embeddings).all(axis=1) & [found.problem is None for found in findings]
        try:
            file.parent.mkdir(0o700, parents=True, exist_ok=True)
            with open(file, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as log:
                log.write(file.name.encode() * (log.tell() == 0) + rows[sound].tobytes())
        except OSError as error:
            self._file = None
            self._reporter.say(f"Cannot cache embeddings in {file.parent}: {error.strerror}.")


def _checksum(row: np.ndarray | np.void) -> int:
    return zlib.crc32(row.tobytes()[:-4])


def _prune(folder: Path) -> None:
    """The oldest go first. Rows that are mapped stay readable."""
    files = sorted(((file.stat(), file) for file in folder.glob(f"*{_SUFFIX}")), key=lambda f: -f[0].st_mtime)
    total = 0
    for status, file in files:
        total += status.st_size
        if total > _MOST_BYTES and status.st_mtime < time.time() - _KEPT_SECONDS:
            with file.open("rb") as content:
                is_ours = content.read(len(file.name)) == file.name.encode()
            if is_ours:
                file.unlink()
