"""The one way to the disk. A file is replaced or removed only if it is as this product wrote it.

A folder's ledger has a line for each file that was written there. Files from before there were ledgers are
known by their form.
"""

import hashlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from audoformer.errors import InputError
from audoformer.processes import is_writer
from audoformer.reporting import Reporter

LEDGER = ".audoformer-written"
LOCK = ".lock"


class State(Enum):
    OURS = auto()
    """As we wrote it, or with nothing in it to lose."""
    UNPROVEN = auto()
    """It has our form, but an edit would not show. It is renamed, not replaced."""
    EDITED = auto()
    FOREIGN = auto()


class Kind(NamedTuple):
    """What one sort of command writes. No other sort replaces it on the ledger's word."""

    name: str
    recognise: Callable[[Path], State] = lambda _: State.FOREIGN
    """Judges a file that the ledger does not have."""
    unrecorded: Callable[[str], bool] = lambda _: False
    """Whether a file of this name changes in use, so that its form alone must tell."""
    renamed: Mapping[str, str] = {}
    """An edited file stops the command, but for these, which are renamed with the given word."""


class Destination:
    """A folder to write in. `require` refuses before the work; writing afterwards still loses nothing."""

    def __init__(
        self,
        folder: Path,
        kind: Kind,
        inputs: Iterable[str | Path] = (),
        reporter: Reporter | None = None,
        named: bool | None = None,
    ) -> None:
        """`inputs` are the files that the command reads.

        `named` is --overwrite, where --out names one file: our file is then replaced even if it was edited.
        """
        self.folder = folder
        self.reporter = reporter or Reporter()
        self._kind = kind
        self._inputs = [Path(place).expanduser() for place in inputs]
        self._named = named
        self._holds_lock = False
        self._digests: dict[tuple[int, ...], str] = {}

    def require(self, files: Iterable[str] | Mapping[str, bytes] = ()) -> None:
        """Refuse unless these files may be written. One that has the very bytes already is no obstacle."""
        absolute = self.folder.absolute()
        existing = next(path for path in (absolute, *absolute.parents) if os.path.lexists(path))
        if not existing.is_dir():
            raise InputError(f"Cannot write to {self.folder}: {existing} is a file, not a folder.")
        if not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(f"Cannot write to {self.folder}: {existing} is not writable.")
        self.require_unlocked()
        ledger = self._ledger()
        for name in files:
            file = self.folder / name
            state = self._state(name, ledger, files[name] if isinstance(files, Mapping) else None)
            if state is State.EDITED and name in self._kind.renamed:
                continue
            if self._is_input(file):
                raise InputError(
                    f"{file} is an input of this command, and is never altered. Choose another --out."
                )
            if state is State.FOREIGN:
                raise InputError(
                    f"{file} is not known as this command's own output, so it is never replaced. "
                    "Choose another --out, or move the file."
                )
            if state is State.EDITED and not self._named:
                way = "Move it" if self._named is None else "Replace it with --overwrite"
                raise InputError(f"{file} was edited since it was written. {way}, or choose another --out.")

    def require_unlocked(self) -> None:
        lock = self.folder / LOCK
        # A lock that holds something is another program's, and taking it could empty it.
        is_ours = lock.is_file() and not lock.is_symlink() and not lock.stat().st_size
        if is_ours and is_writer() and not self._holds_lock:
            with suppress(PermissionError), self.locked():
                pass

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its process ends, however it ends."""
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.folder / LOCK).acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"Another run is writing to {self.folder}. Wait for it, or use another --out."
            ) from None
        with lock:
            self._holds_lock = True
            try:
                yield
            finally:
                self._holds_lock = False

    def write(self, files: Mapping[str, bytes]) -> None:
        with self.replacing(*files) as partials:
            for partial, content in zip(partials, files.values(), strict=True):
                partial.write_bytes(content)

    @contextmanager
    def replacing(self, *names: str) -> Iterator[list[Path]]:
        """Paths to write, which take these names in order once all are whole and on the disk."""
        with _partials([self.folder / name for name in names]) as partials:
            yield partials
            ledger, lines = self._ledger(), []
            for name, partial in zip(names, partials, strict=True):
                _sync(partial)
                if not self._kind.unrecorded(name):
                    lines.append((name, self._digest(partial)))
            digests = dict(lines)
            doubtful = [
                name
                for name in names
                if self._is_worth_keeping(name, ledger) and not self._has(name, digests.get(name))
            ]
            # First the ledger, so that after a kill it knows both the old file and the new.
            self._record([line for line in lines if line[1] not in ledger.get(line[0], ())])
            for name in doubtful:
                self._rename(name)
            for name, partial in zip(names, partials, strict=True):
                partial.replace(self.folder / name)

    def remove(self, names: Iterable[str]) -> None:
        """Clear away our earlier files. An input, or a file that is not ours, stays."""
        ledger = self._ledger()
        for name in names:
            file, state = self.folder / name, self._state(name, ledger)
            if state is State.FOREIGN or (self._is_input(file) and name not in self._kind.renamed):
                continue
            if self._is_worth_keeping(name, ledger):
                self._rename(name)
            else:
                file.unlink(missing_ok=True)

    def amend(self, name: str, change: Callable[[bytes], bytes]) -> None:
        """For a file that the user shares with us. `change` must keep all that it holds."""
        file = self.folder / name
        with _partials([file]) as (partial,):
            partial.write_bytes(change(file.read_bytes()))
            _sync(partial)
            partial.replace(file)

    def append(self, name: str, text: str) -> None:
        """To a log that `write` has begun."""
        with (self.folder / name).open("a", encoding="utf-8", newline="") as file:
            file.write(text)

    def _state(self, name: str, ledger: Mapping[str, set[str]], content: bytes | None = None) -> State:
        file = self.folder / name
        if not file.exists():
            return State.OURS
        if not file.is_file() or not os.access(file, os.R_OK):
            return State.FOREIGN
        if not file.stat().st_size or (content and self._has(name, hashlib.sha256(content).hexdigest())):
            return State.OURS
        if name in ledger:
            return State.OURS if self._digest(file) in ledger[name] else State.EDITED
        return self._kind.recognise(file)

    def _is_worth_keeping(self, name: str, ledger: Mapping[str, set[str]]) -> bool:
        state = self._state(name, ledger)
        replaceable = state is State.OURS or (state is State.EDITED and self._named)
        return not replaceable or self._is_input(self.folder / name)

    def _is_input(self, file: Path) -> bool:
        # By the file itself, whatever link or spelling leads to it.
        return file.exists() and any(place.exists() and file.samefile(place) for place in self._inputs)

    def _has(self, name: str, digest: str | None) -> bool:
        return (self.folder / name).is_file() and self._digest(self.folder / name) == digest

    def _digest(self, file: Path) -> str:
        status = file.stat()
        key = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if key not in self._digests:
            with file.open("rb") as opened:
                self._digests[key] = hashlib.file_digest(opened, "sha256").hexdigest()
        return self._digests[key]

    def _rename(self, name: str) -> None:
        file = self.folder / name
        word = self._kind.renamed.get(name, "kept")
        places = (file.with_name(f"{file.stem}-{word}-{at}{file.suffix}") for at in itertools.count(1))
        kept = file.rename(next(place for place in places if not os.path.lexists(place)))
        self.reporter.say(f"The earlier {name} may hold work of yours, and is now {kept}.")

    def _ledger(self) -> dict[str, set[str]]:
        """The digests that each name has had."""
        found: dict[str, set[str]] = {}
        with suppress(FileNotFoundError, PermissionError):
            for line in (self.folder / LEDGER).read_bytes().splitlines():
                kind, _, rest = os.fsdecode(line).partition(" ")
                digest, _, name = rest.partition(" ")
                if kind == self._kind.name:
                    found.setdefault(name, set()).add(digest)
        return found

    def _record(self, lines: list[tuple[str, str]]) -> None:
        """Appends, so that commands which share a folder need no lock."""
        text = "".join(f"{self._kind.name} {digest} {name}\n" for name, digest in lines)
        # In a shared folder the ledger may be another user's. The files are then known by their form.
        if text:
            with suppress(PermissionError), (self.folder / LEDGER).open("ab") as file:
                file.write(os.fsencode(text))
                file.flush()
                os.fsync(file.fileno())


def head(file: Path, size: int = 4096) -> bytes:
    """The first bytes, to recognise a file by; none, where there is no file."""
    if not file.is_file():
        return b""
    with file.open("rb") as opened:
        return opened.read(size)


@contextmanager
def _partials(files: list[Path]) -> Iterator[list[Path]]:
    partials = [file.with_name(f".{file.name}.partial") for file in files]
    with ExitStack() as stack:
        for partial in partials:
            partial.parent.mkdir(parents=True, exist_ok=True)
            partial.unlink(missing_ok=True)  # a kill's, which may be linked to another file by now
            stack.callback(partial.unlink, missing_ok=True)
        yield partials


def _sync(file: Path) -> None:
    with file.open("r+b") as opened:  # Windows syncs only a handle that can write
        os.fsync(opened.fileno())
