"""A folder's record of the files that we wrote there: a line of `kind digest name` for each."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

LEDGER = ".audoformer-written"
INTERIM = ".audoformer-writing"
"""A second ledger, for the many versions of a run's checkpoint and log. A finished run deletes it."""
_LINE = re.compile(r"^(\w+) ([0-9a-f]{64}) (.+)$", re.MULTILINE)


def read(folder: Path, kind: str) -> dict[str, set[str]]:
    """The SHA-256 digests that each name has had, as this kind of command wrote it."""
    found: dict[str, set[str]] = {}
    for writer, digest, name in _LINE.findall(f"{_text(folder / LEDGER)}\n{_text(folder / INTERIM)}"):
        if writer == kind:
            found.setdefault(name, set()).add(digest)
    return found


def record(file: Path, kind: str, digests: Mapping[str, str]) -> None:
    """Add files to a ledger. It only appends, so commands that share a folder need no lock."""
    earlier = _text(file)
    lines = [f"{kind} {digest} {name}\n" for name, digest in digests.items()]
    addition = "".join(line for line in lines if line not in earlier)
    if not addition:
        return
    if earlier and not earlier.endswith("\n"):  # a kill cut the last line short
        addition = "\n" + addition
    # In a shared folder the ledger may be another user's. The files then count as the user's own.
    with suppress(PermissionError), file.open("ab") as opened:
        opened.write(os.fsencode(addition))
        opened.flush()
        os.fsync(opened.fileno())


def is_foreign(file: Path) -> bool:
    """Whether something else stands in a ledger's place, and must not be written through."""
    text = _text(file)
    return file.is_symlink() or file.is_dir() or bool(text and not _LINE.search(text))


def _text(file: Path) -> str:
    return os.fsdecode(file.read_bytes()) if file.is_file() and os.access(file, os.R_OK) else ""
