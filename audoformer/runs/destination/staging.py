"""Put several files in place in one atomic step, in a folder that also holds the user's own.

The new files are written to `new`, in a staging folder with a random name, and the old ones get hard links in
`old`. Each name then becomes a symbolic link through `current`, which points to `old`. One rename points
`current` to `new`, and the links give way to the files. After a kill, any program reads one whole set.
"""

import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from audoformer.errors import InputError

_PREFIX = ".audoformer-partial-"


class Staging:
    """A hidden folder in which one command prepares its files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.folder = path.parent
        self.new = path / "new"
        self._old = path / "old"
        self._current = path / "current"
        self.lock = FileLock(path / "lock")
        self.mark = path / path.name
        """An empty file that proves that the staging folder is ours. It is made once the lock is held."""

    def switch(self, names: Sequence[str], obsolete: Sequence[str]) -> None:
        """Give the files in `new` these `names` in the folder, and delete the `obsolete` ones."""
        every = [*names, *obsolete]
        if len(every) > 1 and self._link_old_files(every):
            for name in every:
                file = self.folder / name
                target = self.path.resolve() / self._current.name / name
                self._link(file, os.path.relpath(target, file.parent.resolve()))
            self._link(self._current, self.new.name)
            return
        # Without links, all old files but the first are deleted, and that one is replaced first.
        # A kill can then leave a part of one set, but still no mixture of two.
        for name in reversed(names[1:]):
            (self.folder / name).unlink(missing_ok=True)
        for name in names:
            (self.new / name).replace(self.folder / name)
        for name in obsolete:
            (self.folder / name).unlink()

    def dissolve(self) -> None:
        """Turn the links into the files that they lead to, and delete the rest. The caller holds the lock."""
        parts = self.new, self._old
        for name in {file.relative_to(part) for part in parts for file in part.rglob("*")}:
            file = self.folder / name
            if is_staged(file, self.path.name):
                if (self._current / name).exists():
                    (self._current / name).replace(file)
                else:
                    file.unlink()
        for part in parts:  # before the mark, so that a kill leaves nothing large behind for good
            shutil.rmtree(part, ignore_errors=True)
        self.lock.release(force=True)
        shutil.rmtree(self.path, ignore_errors=True)

    def _link_old_files(self, names: Sequence[str]) -> bool:
        """Give the present files hard links in `old`, and return whether the atomic switch can follow.

        It cannot on a file system without links, or on Windows, which cannot replace a link to a folder.
        """
        self._old.mkdir()
        if any(other != self._old for other in self.folder.glob(f"{_PREFIX}*/{self._old.name}")):
            raise InputError(f"Another run is writing to {self.folder}. Wait for it, or use another --out.")
        try:
            self._current.symlink_to(self._old.name)
            for name in names:
                if (self.folder / name).exists():
                    (self._old / name).parent.mkdir(parents=True, exist_ok=True)
                    (self._old / name).hardlink_to(self.folder / name)
        except OSError:
            return False
        return os.name == "posix"

    def _link(self, place: Path, target: str) -> None:
        """Atomically make `place` a symbolic link."""
        link = self.path / "link"
        link.symlink_to(target)
        link.replace(place)


@contextmanager
def staging_in(folder: Path) -> Iterator[Staging]:
    """A new staging folder, which is dissolved afterwards whatever happens."""
    clear_abandoned(folder)
    staging = Staging(folder / f"{_PREFIX}{secrets.token_hex(8)}")
    staging.path.mkdir(parents=True)
    with staging.lock:
        try:
            staging.mark.touch()
            yield staging
        finally:
            staging.dissolve()


def clear_abandoned(folder: Path) -> None:
    """Dissolve the staging folders of killed commands, which are those whose lock is free."""
    for staging in map(Staging, folder.glob(f"{_PREFIX}*")):
        if staging.mark.exists() and not staging.path.is_symlink():
            with suppress(Timeout, PermissionError), staging.lock.acquire(blocking=False):
                staging.dissolve()


def is_staged(file: Path, staging: str = _PREFIX) -> bool:
    """Whether it is one of the links that stand for our files during a switch."""
    return file.is_symlink() and any(part.startswith(staging) for part in file.readlink().parts)
