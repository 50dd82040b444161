"""What a backbone has computed for each image, kept on the disk: its embedding, or a cached view.

Each pass appends to a file of its own, so a kill loses no finished batch and runs need no lock. The files
are safe to delete: a row that is missing or damaged is computed again.

A file starts with its own name, which shows that we wrote it. Next come the backbone's outputs for the
fingerprint's probe images, which tell apart two models with the same weights but different code. Rows of one
size follow, each with a key, the values and a checksum.
"""

import hashlib
import json
import os
import secrets
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np

from audoformer.models.backbone import Backbone
from audoformer.models.fingerprint import Fingerprint, depends_on_batch, outputs_agree
from audoformer.models.libraries.rebuilding import description
from audoformer.reporting import Reporter
from audoformer.settings import Settings

_VERSION = 3  # raise it when the same image and weights come to give other values
_LIBRARIES = ("torch", "timm", "torchvision", "transformers", "pillow")
_SUFFIX = ".embeddings"
_MOST_BYTES = 2**31
_WORTH_MAPPING = 2**24  # a mapping holds a file descriptor, and small files can be thousands
_MIN_AGE_TO_PRUNE = 24 * 3600  # seconds


class DiskCache:
    """Arrays of one shape, by keys of 32 bytes."""

    def __init__(
        self, folder: Path, name: str, probe_outputs: list[float], shape: tuple[int, ...], reporter: Reporter
    ) -> None:
        """It reads the files that have this `name`, and whose probe outputs agree with these."""
        self.folder = folder
        self._probe_outputs = probe_outputs
        self._row_type = np.dtype([("key", "V32"), ("values", "<f4", shape), ("checksum", "<u4")])
        self._reporter = reporter
        self._new_file: Path | None = folder / f"{name}-{secrets.token_hex(8)}{_SUFFIX}"
        self._tables: list[np.ndarray] = []
        self._places: dict[bytes, tuple[int, int]] = {}
        with suppress(OSError):
            # A later file's row replaces an earlier one's, which may have been found damaged.
            for file in sorted(folder.glob(f"{name}-*{_SUFFIX}"), key=os.path.getmtime):
                with suppress(OSError, ValueError):
                    self._open(file)

    def get(self, key: bytes) -> np.ndarray | None:
        """The values, unless they are missing or damaged."""
        if key not in self._places:
            return None
        table, index = self._places[key]
        row = self._tables[table][index]
        return row["values"] if _checksum(row) == row["checksum"] else None

    def add(self, keys: Sequence[bytes], values: np.ndarray) -> None:
        """Append rows for later passes. Those that are not finite are left out."""
        file = self._new_file
        if file is None or not keys:
            return
        rows = np.zeros(len(keys), self._row_type)
        rows["key"] = keys
        rows["values"] = values
        rows["checksum"] = [_checksum(row) for row in rows]
        is_finite = np.isfinite(values).reshape(len(keys), -1).all(axis=1)
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            with open(file, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as stream:
                if stream.tell() == 0:
                    stream.write(file.name.encode() + np.array(self._probe_outputs, "<f8").tobytes())
                stream.write(rows[is_finite].tobytes())
        except OSError as error:
            self._new_file = None
            self._reporter.say(f"Cannot keep a cache in {self.folder}: {error.strerror}.")

    def _open(self, file: Path) -> None:
        stored_outputs = np.fromfile(file, "<f8", len(self._probe_outputs), offset=len(file.name))
        if not outputs_agree(self._probe_outputs, stored_outputs.tolist()):
            return
        start = len(file.name) + stored_outputs.nbytes
        size = file.stat().st_size
        count = (size - start) // self._row_type.itemsize
        if size > _WORTH_MAPPING:
            table = np.memmap(file, self._row_type, "r", start, count).view(np.ndarray)
        else:
            table = np.fromfile(file, self._row_type, count, offset=start)
        for index, key in enumerate(table["key"].tolist()):
            self._places[key] = len(self._tables), index
        self._tables.append(table)


def open_cache(
    backbone: Backbone,
    fingerprint: Fingerprint,
    shape: tuple[int, ...],
    conditions: Sequence[object],
    settings: Settings,
    reporter: Reporter,
) -> DiskCache | None:
    """The cache for this backbone's results, or None if they may not be cached.

    `conditions` names whatever else the results depend on, apart from the image. The head plays no part, so a
    run's model shares the cache of the model that it was adapted from.
    """
    if settings.cache_dir == "off" or settings.reference or depends_on_batch(backbone):
        return None
    if settings.cache_dir:
        folder = Path(settings.cache_dir).expanduser()
    else:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "audoformer"
        with suppress(OSError):
            _prune(folder)
    versions = [_VERSION, *map(version, _LIBRARIES)]
    facts = [versions, fingerprint.encoder_digest, description(backbone), repr(backbone), shape, conditions]
    name = hashlib.sha256(json.dumps(facts, default=repr, sort_keys=True).encode()).hexdigest()[:32]
    return DiskCache(folder, name, fingerprint.embeddings, shape, reporter)


def _checksum(row: np.ndarray | np.void) -> int:
    return zlib.crc32(row.tobytes()[:-4])


def _prune(folder: Path) -> None:
    """Delete our oldest files, until the rest fit in `_MOST_BYTES`.

    A file that is less than a day old always stays, however large it is, since its pass may yet be resumed.
    """
    total = 0
    for file in sorted(folder.glob(f"*{_SUFFIX}"), key=os.path.getmtime, reverse=True):
        status = file.stat()
        total += status.st_size
        if total > _MOST_BYTES and status.st_mtime < time.time() - _MIN_AGE_TO_PRUNE:
            with file.open("rb") as content:
                is_ours = content.read(len(file.name)) == file.name.encode()
            if is_ours:
                file.unlink()
