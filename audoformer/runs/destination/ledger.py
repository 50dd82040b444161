"""A folder's record of the files that we wrote there: a line of `kind digest name` for each."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

LEDGER = ".audoformer-written"
INTERIM = ".audoformer-writing"
"""The same, for the many versions of a run's checkpoint and log. It goes when the run has finished."""
_LINE = re.compile(r"^(\w+) ([0-9a-f]{64}) (.+)$", re.MULTILINE)


def read(folder: Path, kind: str) -> dict[str, set[str]]:
    """The SHA-256 digests that each name has had, as this kind of command wrote it."""
    found: dict[str, set[str]] = {}
    for writer, digest, name in _LINE.findall(f"{_text(folder / LEDGER)}\n{_text(folder / INTERIM)}"):
        if writer == kind:
            found.setdefault(name, set()).add(digest)
    return found


def record(file: Path, kind: str, digests: Mapping[str, str]) -> None:
    """Appends, so that commands which share a folder need no lock."""
    earlier = _text(file)
    lines = [line for name, digest in digests.items() if (line := f"{kind} {digest} {name}\n") not in earlier]
    is_cut_short = earlier[-1:] not in ("", "\n")
    if lines:
        # In a shared folder the ledger may be another user's. The files then count as the user's own.
        with suppress(PermissionError), file.open("ab") as opened:
            opened.write(os.fsencode("\n" * is_cut_short + "".join(lines)))
            opened.flush()
            os.fsync(opened.fileno())


def is_foreign(file: Path) -> bool:
    """Whether something else stands in a ledger's place, and must not be written through."""
    text = _text(file)
    return file.is_symlink() or file.is_dir() or bool(text and not _LINE.search(text))


def _text(file: Path) -> str:
    return os.fsdecode(file.read_bytes()) if file.is_file() and os.access(file, os.R_OK) else ""
