"""The write guard, through which every output reaches the disk.

Each folder has a ledger with the digest of every file that we wrote there. A file is replaced or deleted only
if the ledger shows that it is ours and unchanged. Any other file that is in the way is refused before the
work starts, or set aside under a new name.
"""

import errno
import hashlib
import itertools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from audoformer.errors import InputError, TrainingError
from audoformer.reporting import Reporter
from audoformer.runs.destination import ledger
from audoformer.runs.destination.staging import clear_abandoned, is_staged, staging_in
from audoformer.runs.names import REVIEW
from audoformer.runtime.launch import is_writer

LOCK = ".lock"
_Recorded = Mapping[str, set[str]]
"""The digests that the ledger has for each file's name."""


class Destination:
    """A folder that a command writes in.

    Call `require` before the work, so that an obstacle is reported early. Writing is safe without it: a file
    of the user's that has appeared in the meantime is set aside.
    """

    def __init__(
        self,
        folder: Path,
        kind: str,
        inputs: Iterable[str | Path] = (),
        reporter: Reporter | None = None,
        overwrite: bool | None = None,
        set_aside: Mapping[str, str] | None = None,
    ) -> None:
        """
        Args:
            kind: the kind of command, such as "run". It replaces only files that the same kind wrote.
            inputs: the files and folders that the command reads, which are never altered.
            overwrite: whether an output that the user has edited may be set aside. None for a command
                whose --overwrite does not mean that.
            set_aside: names of files that are always set aside if they were edited, each with the word that
                goes into its new name, as "filled" does in `review-filled-1.csv`.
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
        """Raise unless these files may be written.

        If their contents are given too, a file that already has its new content is no obstacle.
        """
        absolute = self.folder.absolute()
        existing = next(path for path in (absolute, *absolute.parents) if os.path.lexists(path))
        if not existing.is_dir():
            raise InputError(f"Cannot write to {self.folder}: {existing} is a file, not a folder.")
        if not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(f"Cannot write to {self.folder}: {existing} is not writable.")
        self.require_unlocked()
        recorded = ledger.read(self.folder, self._kind)
        for name in files:
            new_digest = _sha256(files[name]) if isinstance(files, Mapping) else None
            self._require_replaceable(name, recorded, new_digest)

    def require_unlocked(self) -> None:
        """Raise if another run is writing to the folder."""
        lock = self.folder / LOCK
        # A lock file that is not empty is another program's, and taking the lock could empty it.
        is_our_lock = _is_plain(lock) and lock.stat().st_size == 0
        if is_our_lock and is_writer() and not self._holds_lock:
            with suppress(PermissionError), self._lock():
                pass

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other commands out of the folder. The system frees the lock even if the process is killed."""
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

    def written_in(self, subfolder: str) -> list[str]:
        """The names of the files that this kind of command has written below a subfolder."""
        return [name for name in ledger.read(self.folder, self._kind) if name.startswith(f"{subfolder}/")]

    def write(self, files: Mapping[str, bytes], obsolete: Iterable[str] = (), interim: bool = False) -> None:
        """Write these files and delete our `obsolete` ones, in one atomic step.

        `interim` files are those of a run under way, which have a ledger of their own.
        """
        with self.replacing(*files, obsolete=obsolete, interim=interim) as partials:
            for partial, content in zip(partials, files.values(), strict=True):
                partial.write_bytes(content)

    def remove(self, names: Iterable[str]) -> None:
        """Delete these files of ours. One that was edited is set aside."""
        existing = [name for name in names if (self.folder / name).exists()]
        if existing:
            self.write({}, existing)

    @contextmanager
    def replacing(
        self, *names: str, obsolete: Iterable[str] = (), interim: bool = False
    ) -> Iterator[list[Path]]:
        """Yield a temporary path for each name. Once all are written, they take those names together."""
        with writing_to(self.folder), staging_in(self.folder) as staging:
            for name in names:
                (staging.new / name).parent.mkdir(parents=True, exist_ok=True)
            yield [staging.new / name for name in names]

            digests = {name: self._sync(staging.new / name) for name in names}
            for name in names:
                if _is_plain(self.folder / name):  # a file that the user made private stays private
                    shutil.copymode(self.folder / name, staging.new / name)
            recorded = ledger.read(self.folder, self._kind)
            removed = [name for name in obsolete if name not in names and self._may_remove(name, recorded)]
            # The ledger comes first, so that after a kill it knows both the old files and the new.
            self._record(digests, interim)
            for name in (*names, *removed):
                file = self.folder / name
                file.parent.mkdir(parents=True, exist_ok=True)
                if not self._is_ours(name, recorded, digests.get(name)) or self._is_input(file):
                    self._keep_copy(name)
            staging.switch(names, [name for name in removed if (self.folder / name).exists()])
        self._remove_empty_folders(removed)

    def amend(self, name: str, change: Callable[[bytes], bytes]) -> None:
        """Change a file that the user edits too. `change` must keep all that the user put in it."""
        file = (self.folder / name).resolve()
        with writing_to(file.parent), staging_in(file.parent) as staging:
            partial = staging.path / file.name
            partial.touch(mode=0o600)
            partial.write_bytes(change(file.read_bytes()))
            digest = self._sync(partial)
            shutil.copymode(file, partial)
            if self._is_ours(name, {}):
                self._record({name: digest})
            partial.replace(file)

    def append(self, name: str, lines: Sequence[str]) -> None:
        """Add the last of these `lines` to a log that holds the others. Any other log is written anew."""
        file = self.folder / name
        content = "".join(lines).encode()
        new_line = lines[-1].encode()
        if not _is_plain(file) or file.read_bytes() + new_line != content:
            self.write({name: content}, interim=True)
            return
        with writing_to(self.folder):
            self._record({name: _sha256(content)}, interim=True)
            with file.open("ab") as log:
                log.write(new_line)

    def _require_replaceable(self, name: str, recorded: _Recorded, new_digest: str | None) -> None:
        file = self.folder / name
        is_ours = self._is_ours(name, recorded, new_digest)
        if not is_ours and name in self._set_aside and _is_plain(file):
            return
        if self._is_input(file):
            if name == REVIEW and is_ours:
                raise InputError(self._advice_on_blank_review())
            raise InputError(
                f"{file} is an input of this command, and is never altered. Choose another --out."
            )
        if is_ours:
            return
        if name not in recorded or not _is_plain(file):
            raise InputError(
                f"{file} is not known as this command's own output, so it is never replaced. "
                "Choose another --out, or move the file."
            )
        if not self._overwrite:
            remedy = "Move it" if self._overwrite is None else "Set it aside with --overwrite"
            raise InputError(f"{file} was edited since it was written. {remedy}, or choose another --out.")

    def _advice_on_blank_review(self) -> str:
        """For `--labels RUN/review.csv --out RUN`, whose first use sets the labels aside."""
        file = self.folder / REVIEW
        earlier = list(itertools.takewhile(os.path.lexists, self._names_for_copies(REVIEW)))
        if not earlier:
            return f"{file} has no labels yet. Give some with `review {self.folder}`, and try again."
        flags = " ".join(f"--labels {copy}" for copy in earlier)
        return f"{file} has no labels: yours were set aside when the run was overwritten. Give {flags}."

    def _lock(self) -> AbstractContextManager[object]:
        try:
            return FileLock(self.folder / LOCK).acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"Another run is writing to {self.folder}. Wait for it, or use another --out."
            ) from None

    def _is_ours(self, name: str, recorded: _Recorded, new_digest: str | None = None) -> bool:
        """Whether replacing a file loses nothing: it is absent, empty, unedited, or equal to the new."""
        file = self.folder / name
        if not _is_plain(file):
            return not os.path.lexists(file) or is_staged(file)
        if name == ledger.INTERIM:
            return not ledger.is_foreign(file)
        digest = self._digest(file)
        if digest in (_sha256(b""), new_digest, *recorded.get(name, ())):
            return True
        # Another command may have written it since the ledger was read.
        return digest in ledger.read(self.folder, self._kind).get(name, ())

    def _may_remove(self, name: str, recorded: _Recorded) -> bool:
        """Whether an obsolete file should leave its name. If it was edited, a copy is kept."""
        file = self.folder / name
        if not _is_plain(file):
            return False
        if name in self._set_aside:
            return True
        return (name in recorded or name == ledger.INTERIM) and not self._is_input(file)

    def _is_input(self, file: Path) -> bool:
        """Whether the command reads this file, under whatever link or spelling."""
        return file.exists() and any(place.exists() and file.samefile(place) for place in self._inputs)

    def _digest(self, file: Path) -> str:
        """The file's SHA-256. It is remembered until the file changes, since weights are large."""
        status = file.stat()
        key = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if key not in self._digests:
            with file.open("rb") as opened:
                self._digests[key] = hashlib.file_digest(opened, "sha256").hexdigest()
        return self._digests[key]

    def _sync(self, file: Path) -> str:
        """Flush a file to the disk, and return its digest, which is computed during the wait."""
        # Windows syncs only a file that is open for writing.
        with file.open("r+b") as opened, ThreadPoolExecutor(1) as pool:
            digest = pool.submit(self._digest, file)
            os.fsync(opened.fileno())
        return digest.result()

    def _record(self, digests: Mapping[str, str], interim: bool = False) -> None:
        file = self.folder / (ledger.INTERIM if interim else ledger.LEDGER)
        if ledger.is_foreign(file):
            self._keep_copy(file.name)
            file.unlink(missing_ok=True)
        ledger.record(file, self._kind, digests)

    def _names_for_copies(self, name: str) -> Iterator[Path]:
        """Where a file is set aside: `NAME-kept-1.EXT`, `NAME-kept-2.EXT` and so on."""
        file = self.folder / name
        word = self._set_aside.get(name, "kept")
        for number in itertools.count(1):
            yield file.with_name(f"{file.stem}-{word}-{number}{file.suffix}")

    def _keep_copy(self, name: str) -> None:
        """Set a file aside under a new name, and tell the user."""
        file = self.folder / name
        copy = next(place for place in self._names_for_copies(name) if not os.path.lexists(place))
        if _is_plain(file):
            with suppress(OSError):  # a hard link, unlike a rename, leaves the old set whole until the switch
                copy.hardlink_to(file)
        if not copy.exists():
            file.rename(copy)
        self.reporter.say(f"The earlier {name} may hold work of yours, and is now {copy}.")

    def _remove_empty_folders(self, removed: Iterable[str]) -> None:
        """Delete the subfolders that held nothing but these files."""
        subfolders = {parent for name in removed for parent in Path(name).parents[:-1]}
        for subfolder in sorted(subfolders, reverse=True):
            with suppress(OSError):  # it is not empty
                (self.folder / subfolder).rmdir()


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turn a failure to write, such as a full disk, into a message."""
    try:
        yield
    except OSError as error:
        # Predictions are computed while they are written, so these errors come from reading an image.
        if error.errno in (None, errno.ENOENT):
            raise
        raise TrainingError(
            f"Cannot write to {folder}: {error.strerror}. What was saved before is whole."
        ) from error


def _is_plain(file: Path) -> bool:
    """Whether it is a readable file, and not a link that the user made."""
    return file.is_file() and os.access(file, os.R_OK) and (not file.is_symlink() or is_staged(file))


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
