"""Write files so that a kill or a full disk leaves the old one whole."""

import io
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from audoformer.errors import InputError


def read_text(file: Path, max_bytes: int, errors: str = "strict") -> str:
    """A user's file, in UTF-8 or, as Excel and PowerShell can save it, UTF-16."""
    try:
        with file.open("rb") as opened:
            content = opened.read(max_bytes + 1)
        if len(content) > max_bytes:
            raise InputError(f"it is larger than the limit of {max_bytes:,} bytes.")
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), errors).read()
    except OSError as error:
        raise InputError(f"{error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f'line {line}: it is not UTF-8 text. Save it as UTF-8 (in Excel, "CSV UTF-8").'
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write that takes `path`'s place once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def json_bytes(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def write_together(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write every file before any takes its place. They then take their places in order."""
    with ExitStack() as stack:
        for name in reversed(list(files)):
            stack.enter_context(replacing(folder / name)).write_bytes(files[name])


def require_writable(folder: Path) -> None:
    """Refuse now what would otherwise fail after the work is done."""
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"Cannot write to {folder}: {existing} is a file, not a folder.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write to {folder}: {existing} is not writable.")
