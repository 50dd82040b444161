"""Read one image of a Parquet file, although pyarrow can only read a row group from its start.

- The latest images are kept in memory, so reading near the last place costs nothing more.
- A small group is read whole whenever one of its images is missing.
- A large group is streamed, and the stream stays open, so reading it in order costs one pass.
- A large group that has to be started again and again is copied to a temporary file, once.
"""

import functools
import os
import tempfile
import threading
import weakref
from collections import Counter, OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from audoformer.data.archives.members import MAX_MEMBER_BYTES, TOO_LARGE
from audoformer.errors import InputError, first_line

NO_BYTES = (
    "the row holds no image, at most its path. Write the file with the images embedded, as "
    "`datasets.table.embed_table_storage` does, or list the paths in a CSV"
)

_KEPT_BYTES = 2**27
_KEPT_IMAGES = 3 * 1024
# A group above either limit is large. A small group is read whole into the cache of recent images, so these
# limits are well below the cache's, or the group's last rows would evict its first.
_LARGE_GROUP_BYTES = 2**25
_LARGE_GROUP_ROWS = 256
_STARTS_BEFORE_COPYING = 2
_OPEN_STREAMS = 2
_ROWS_AT_ONCE = 8
_GROUP_LOCKS = 61


class RowGroup(NamedTuple):
    changed_at: int
    """The file's modification time, so that a rewritten file is not served from what was kept."""
    column: str
    number: int
    first_row: int
    rows: int
    size: int
    """The images' uncompressed bytes."""

    @property
    def is_large(self) -> bool:
        return self.size > _LARGE_GROUP_BYTES or self.rows > _LARGE_GROUP_ROWS


_Key = tuple[Path, RowGroup]
_Problem = str
"""Why a row has no image. It is kept in the image's place, and raised only if that row is asked for."""
_ImageOrProblem = bytes | _Problem
_Stream = Iterator[_ImageOrProblem]


def read(archive: Path, group: RowGroup, row: int) -> bytes:
    """The image in a row, which is counted from the start of its group."""
    value = _reader.value((archive, group), row)
    if isinstance(value, _Problem):
        raise InputError(value)
    return value


def opened(source: Path | bytes, metadata: Any = None) -> Any:
    """A `ParquetFile` that reads a column page by page, not all at once."""
    import pyarrow
    from pyarrow import parquet

    file = pyarrow.BufferReader(source) if isinstance(source, bytes) else pyarrow.OSFile(os.fsencode(source))
    return parquet.ParquetFile(
        file, metadata=metadata, buffer_size=2**16, pre_buffer=False, page_checksum_verification=True
    )


@functools.lru_cache(maxsize=64)
def _metadata(archive: Path, changed_at: int) -> Any:
    return opened(archive).metadata


def _values(archive: Path, group: RowGroup) -> Iterator[_ImageOrProblem]:
    """One pass over a group. It gives a value for every row, even if the file is damaged."""
    count = 0
    try:
        file = opened(archive, _metadata(archive, group.changed_at))
        for batch in file.iter_batches(_ROWS_AT_ONCE, [group.number], [group.column], use_threads=False):
            for cell in batch.column(0).to_pylist():
                count += 1
                yield _value_of(cell)
        problem = "its row group is cut short"
    except Exception as error:  # pyarrow raises many types for a damaged file
        problem = f"its row group is damaged ({first_line(error)})"
    for _ in range(count, group.rows):
        yield problem


def _value_of(cell: dict[str, bytes | None] | bytes | None) -> _ImageOrProblem:
    content = cell["bytes"] if isinstance(cell, dict) else cell
    if not content:
        return NO_BYTES
    return content if len(content) <= MAX_MEMBER_BYTES else TOO_LARGE


class _RecentImages:
    """The images that were read last, up to a number and a size."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._values: OrderedDict[tuple[_Key, int], _ImageOrProblem] = OrderedDict()
        self._bytes = 0

    def get(self, key: _Key, row: int) -> _ImageOrProblem | None:
        with self._lock:
            return self._values.get((key, row))

    def add(self, key: _Key, row: int, value: _ImageOrProblem) -> None:
        with self._lock:
            self._bytes -= len(self._values.pop((key, row), b""))
            self._values[key, row] = value
            self._bytes += len(value)
            while self._bytes > _KEPT_BYTES or len(self._values) > _KEPT_IMAGES:
                _, oldest = self._values.popitem(last=False)
                self._bytes -= len(oldest)


class _Copies:
    """Whole groups in one temporary file, from which any image can be read directly."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # For each row, the image's offset and size in the file, or the row's problem.
        self._places: dict[_Key, list[tuple[int, int] | _Problem]] = {}

    def __contains__(self, key: _Key) -> bool:
        return key in self._places

    def add(self, key: _Key) -> None:
        self._places[key] = [
            value if isinstance(value, _Problem) else self._append(value) for value in _values(*key)
        ]

    def get(self, key: _Key, row: int) -> _ImageOrProblem:
        place = self._places[key][row]
        if isinstance(place, _Problem):
            return place
        offset, size = place
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        # Unbuffered, or a forked process would write the buffer again when it drops the file.
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def _append(self, content: bytes) -> tuple[int, int]:
        with self._lock:
            try:
                offset = self._file.seek(0, os.SEEK_END)
                written = 0
                while written < len(content):  # an unbuffered write may take only a part
                    written += self._file.write(content[written:])
            except OSError as error:
                raise InputError(
                    f"its large row group cannot be copied to {tempfile.gettempdir()} ({error.strerror}). "
                    "Set TMPDIR, or write the file with row_group_size=100"
                ) from error
        return offset, len(content)


class _Reader:
    """All that a process remembers of Parquet files. Its threads can read different groups at once."""

    def __init__(self) -> None:
        # Lock striping: a group takes the lock that its hash picks, so the number of locks is fixed.
        self._group_locks = [threading.Lock() for _ in range(_GROUP_LOCKS)]
        self._recent = _RecentImages()
        self._copies = _Copies()
        self._starts: Counter[_Key] = Counter()
        self._streams_lock = threading.Lock()
        self._streams: OrderedDict[_Key, tuple[int, _Stream]] = OrderedDict()  # each with its next row

    def value(self, key: _Key, row: int) -> _ImageOrProblem:
        with self._group_locks[hash(key) % _GROUP_LOCKS]:
            recent = self._recent.get(key, row)
            if recent is not None:
                return recent
            _, group = key
            return self._from_large_group(key, row) if group.is_large else self._from_small_group(key, row)

    def _from_small_group(self, key: _Key, row: int) -> _ImageOrProblem:
        wanted: _ImageOrProblem = ""
        for position, value in enumerate(_values(*key)):
            self._recent.add(key, position, value)
            if position == row:
                wanted = value
        return wanted

    def _from_large_group(self, key: _Key, row: int) -> _ImageOrProblem:
        if key in self._copies:
            return self._copies.get(key, row)
        with self._streams_lock:
            next_row, stream = self._streams.pop(key, (0, None))
        if stream is None or next_row > row:
            self._starts[key] += 1
            if self._starts[key] > _STARTS_BEFORE_COPYING:
                self._copies.add(key)
                return self._copies.get(key, row)
            next_row = 0
            stream = _values(*key)

        for position in range(next_row, row + 1):
            value = next(stream)
            self._recent.add(key, position, value)
        _, group = key
        if row + 1 < group.rows:
            self._keep_open(key, row + 1, stream)
        return value

    def _keep_open(self, key: _Key, next_row: int, stream: _Stream) -> None:
        with self._streams_lock:
            self._streams[key] = next_row, stream
            if len(self._streams) > _OPEN_STREAMS:
                self._streams.popitem(last=False)


_reader = _Reader()


def _start_afresh() -> None:
    """A forked process must not share its parent's locks and file positions."""
    global _reader
    _reader = _Reader()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
