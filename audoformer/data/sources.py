"""Where an image comes from: a file, a member of an archive, or an item of a `Dataset`."""

import io
import stat
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Protocol

from PIL import Image

_READ_WHOLE = 2**25


class Member(ABC):
    """An image inside an archive. It can be hashed and pickled, and read from threads and forked processes.

    Its `str` is the name that predictions give it.
    """

    archive: Path
    position: int
    """Its place in the archive. Members are quickest to read near their neighbours."""
    size: int
    """In bytes, or 0 if only reading tells."""

    @abstractmethod
    def read_bytes(self) -> bytes: ...


class Fetched(Member):
    """A member that was read already, or the reason that it could not be."""

    def __init__(self, member: Member) -> None:
        self._name = str(member)
        self._content = b""
        self._problem: str | None = None
        try:
            self._content = member.read_bytes()
        except Exception as error:  # it is named when its turn comes, like any bad file
            self._problem = problem_in(error)

    def __str__(self) -> str:
        return self._name

    def read_bytes(self) -> bytes:
        if self._problem is not None:
            raise ValueError(self._problem)
        return self._content


class Item(Protocol):
    """An image that the caller holds in memory, or makes on demand."""

    pixel_count: int
    """Its width times its height, or 0 until it has been read."""

    def load(self) -> Image.Image | bytes:
        """The image, or the bytes of its file."""


File = Path | Member
Source = File | Item
Content = io.BufferedReader | io.BytesIO


def problem_in(error: Exception) -> str:
    """A short reason, to put after a bad file's name."""
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def content_of(file: File) -> Content:
    """The file's bytes. A large file is only opened, so that its header can be seen first."""
    if isinstance(file, Path):
        status = file.stat()
        if not stat.S_ISREG(status.st_mode):  # reading a named pipe would wait for ever
            raise ValueError("not a regular file")
        if status.st_size > _READ_WHOLE:
            return file.open("rb")
    return io.BytesIO(file.read_bytes())
