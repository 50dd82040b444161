"""The one way to the disk. A file is deleted only if its folder's ledger has its digest.

Any other file that is in the way is refused before the work, or set aside under another name.
"""

import errno
import hashlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from audoformer.errors import InputError, TrainingError
from audoformer.reporting import Reporter
from audoformer.runs.destination import ledger
from audoformer.runs.destination.staging import clear_abandoned, is_staged, staging_in
from audoformer.runtime.launch import is_writer

LOCK = ".lock"
_Recorded = Mapping[str, set[str]]


class Destination:
    """A folder to write in. `require` refuses before the work; writing afterwards still loses nothing."""

    def __init__(
        self,
        folder: Path,
        kind: str,
        inputs: Iterable[str | Path] = (),
        reporter: Reporter | None = None,
        overwrite: bool | None = None,
        set_aside: Mapping[str, str] | None = None,
    ) -> None:
        """A `kind` of command replaces only its own files, and none of the `inputs` that it reads.

        `overwrite` is for an --out that names one file: if that was changed since, it is set aside.
        Files under the names in `set_aside` always are, with the given word in their new name.
        """
        self.folder = folder
        self.reporter = reporter or Reporter()
        self._kind = kind
        self._inputs = [Path(place).expanduser() for place in inputs]
        self._overwrite = overwrite
        self._set_aside = set_aside or {}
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
        recorded = ledger.read(self.folder, self._kind)
        for name in files:
            file, same = self.folder / name, _sha256(files[name]) if isinstance(files, Mapping) else None
            is_ours = self._is_ours(name, recorded, same)
            if not is_ours and name in self._set_aside and _is_plain(file):
                continue
            if self._is_input(file):
                raise InputError(
                    f"{file} is an input of this command, and is never altered. Choose another --out."
                )
            if is_ours:
                continue
            if name not in recorded or not _is_plain(file):
                raise InputError(
                    f"{file} is not known as this command's own output, so it is never replaced. "
                    "Choose another --out, or move the file."
                )
            if not self._overwrite:
                way = "Move it" if self._overwrite is None else "Set it aside with --overwrite"
                raise InputError(f"{file} was edited since it was written. {way}, or choose another --out.")

    def require_unlocked(self) -> None:
        lock = self.folder / LOCK
        # A lock that holds something is another program's, and taking it could empty it.
        if _is_plain(lock) and not lock.stat().st_size and is_writer() and not self._holds_lock:
            with suppress(PermissionError), self._lock():
                pass

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its process ends, however it ends."""
        with writing_to(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = self._lock()
        with lock:
            self._holds_lock = True
            try:
                clear_abandoned(self.folder)
                yield
            finally:
                self._holds_lock = False

    def write(self, files: Mapping[str, bytes], obsolete: Iterable[str] = (), interim: bool = False) -> None:
        """In one atomic step, which also clears our `obsolete` files. `interim` is for a run under way."""
        with self.replacing(*files, obsolete=obsolete, interim=interim) as partials:
            for partial, content in zip(partials, files.values(), strict=True):
                partial.write_bytes(content)

    def remove(self, names: Iterable[str]) -> None:
        if existing := [name for name in names if (self.folder / name).exists()]:
            self.write({}, existing)

    @contextmanager
    def replacing(
        self, *names: str, obsolete: Iterable[str] = (), interim: bool = False
    ) -> Iterator[list[Path]]:
        """Paths to write, which take these names together once all are whole and on the disk."""
        with writing_to(self.folder), staging_in(self.folder) as staging:
            for name in names:
                (staging.new / name).parent.mkdir(parents=True, exist_ok=True)
            yield [staging.new / name for name in names]
            digests = {name: self._synced(staging.new / name) for name in names}
            recorded = ledger.read(self.folder, self._kind)
            going = [name for name in obsolete if name not in names and self._may_go(name, recorded)]
            # First the ledger, so that after a kill it knows both the old files and the new.
            self._record(digests, interim)
            for name in (*names, *going):
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                if not self._is_ours(name, recorded, digests.get(name)) or self._is_input(self.folder / name):
                    self._keep(name)
            staging.switch(names, [name for name in going if (self.folder / name).exists()])

    def amend(self, name: str, change: Callable[[bytes], bytes]) -> None:
        """For a file that the user shares with us. `change` must keep all that it holds."""
        file = (self.folder / name).resolve()
        with writing_to(file.parent), staging_in(file.parent) as staging:
            (partial := staging.path / file.name).write_bytes(change(file.read_bytes()))
            digest = self._synced(partial)
            if self._is_ours(name, {}):
                self._record({name: digest})
            partial.replace(file)

    def append(self, name: str, lines: Sequence[str]) -> None:
        """Bring a log that `write` has begun up to these `lines`, of which the last is new."""
        file, content = self.folder / name, "".join(lines).encode()
        if not (_is_plain(file) and file.read_bytes() + lines[-1].encode() == content):
            return self.write({name: content}, interim=True)
        with writing_to(self.folder):
            self._record({name: _sha256(content)}, interim=True)
            with file.open("ab") as log:
                log.write(lines[-1].encode())

    def _lock(self) -> AbstractContextManager[object]:
        try:
            return FileLock(self.folder / LOCK).acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"Another run is writing to {self.folder}. Wait for it, or use another --out."
            ) from None

    def _is_ours(self, name: str, recorded: _Recorded, same: str | None = None) -> bool:
        """Whether it is absent, empty, as we wrote it, or the `same` as the new: then nothing is lost."""
        file = self.folder / name
        if not _is_plain(file):
            return not os.path.lexists(file) or is_staged(file)
        if name == ledger.INTERIM:
            return not ledger.is_foreign(file)
        digest = self._digest(file)
        if digest in (_sha256(b""), same, *recorded.get(name, ())):
            return True
        # Another command may have written it since the ledger was read.
        return digest in ledger.read(self.folder, self._kind).get(name, ())

    def _may_go(self, name: str, recorded: _Recorded) -> bool:
        file = self.folder / name
        is_known = (name in recorded or name == ledger.INTERIM) and not self._is_input(file)
        return _is_plain(file) and (is_known or name in self._set_aside)

    def _is_input(self, file: Path) -> bool:
        # By the file itself, whatever link or spelling leads to it.
        return file.exists() and any(place.exists() and file.samefile(place) for place in self._inputs)

    def _digest(self, file: Path) -> str:
        status = file.stat()
        key = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if key not in self._digests:
            with file.open("rb") as opened:
                self._digests[key] = hashlib.file_digest(opened, "sha256").hexdigest()
        return self._digests[key]

    def _synced(self, file: Path) -> str:
        """Its digest, once it is on the disk."""
        with file.open("r+b") as opened, ThreadPoolExecutor(1) as beside:  # Windows syncs only a writer
            digest = beside.submit(self._digest, file)
            os.fsync(opened.fileno())
        return digest.result()

    def _record(self, digests: Mapping[str, str], interim: bool = False) -> None:
        file = self.folder / (ledger.INTERIM if interim else ledger.LEDGER)
        if ledger.is_foreign(file):
            self._keep(file.name)
            file.unlink(missing_ok=True)
        ledger.record(file, self._kind, digests)

    def _keep(self, name: str) -> None:
        file, word = self.folder / name, self._set_aside.get(name, "kept")
        places = (file.with_name(f"{file.stem}-{word}-{at}{file.suffix}") for at in itertools.count(1))
        kept = next(place for place in places if not os.path.lexists(place))
        if _is_plain(file):
            with suppress(OSError):  # a second name leaves the old set whole until the switch
                kept.hardlink_to(file)
        if not kept.exists():
            file.rename(kept)
        self.reporter.say(f"The earlier {name} may hold work of yours, and is now {kept}.")


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (None, errno.ENOENT):  # of reading, as the predictions are computed while written
            raise
        raise TrainingError(
            f"Cannot write to {folder}: {error.strerror}. What was saved before is whole."
        ) from error


def _is_plain(file: Path) -> bool:
    """A readable file, and no link of the user's."""
    return file.is_file() and os.access(file, os.R_OK) and (not file.is_symlink() or is_staged(file))


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
