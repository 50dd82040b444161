"""Zip, tar and Parquet files, read in place. An image in one is named `ARCHIVE/its/name.jpg`."""

import functools
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from audoformer.data.archives import parquet, tars, zips
from audoformer.data.archives.members import Index, NamedMember, name_key, parts_of
from audoformer.data.columns import NO_LABELS
from audoformer.data.sources import File
from audoformer.errors import InputError, first_line, naming
from audoformer.reporting import Reporter
from audoformer.runtime.processes import ALONE, Processes

_SCANS = {".zip": zips.scan, ".tar": tars.scan, ".parquet": parquet.scan}
_DECOMPRESSORS = {".gz": "gunzip", ".tgz": "gunzip", ".bz2": "bunzip2", ".xz": "unxz", ".zst": "unzstd"}
_ARCHIVE_NAME = re.compile(r"\.(zip|parquet|tgz|tar(\.(gz|bz2|xz|zst))?)$", re.IGNORECASE)
_INSIDE = re.compile(r"\.(zip|tar|parquet)(?=[/\\])", re.IGNORECASE)


def is_archive_name(name: str) -> bool:
    return _ARCHIVE_NAME.search(name) is not None


def indices_of(
    archives: Sequence[Path], label_column: str | None, reporter: Reporter, processes: Processes = ALONE
) -> list[Index]:
    """Scan each archive. The processes share the work if all of them see the same archives."""
    seen = [(archive.name, archive.stat().st_size) for archive in archives]
    all_see_the_same = all(theirs == seen for theirs in processes.collect(seen))
    if not all_see_the_same or len(archives) < processes.size:
        processes = ALONE
    own = reporter.track(processes.own(len(archives)), "Listing archives")
    results = processes.merge([_scanned(archives[position], label_column) for position in own])

    indices = []
    for archive, result in zip(archives, results, strict=True):
        if isinstance(result, InputError):
            with naming(archive):
                raise result
        for member in result.members():
            member.archive = archive  # another machine may mount it elsewhere
        indices.append(result)
    return indices


def _scanned(archive: Path, label_column: str | None) -> Index | InputError:
    """The archive's index. An error is returned, so that every process can raise it and none waits."""
    suffix = archive.suffix.lower()
    if suffix in _DECOMPRESSORS:
        command = f"{_DECOMPRESSORS[suffix]} {shlex.quote(str(archive))}"
        return InputError(
            f"a compressed tar cannot be read in place. `{command}` makes it a .tar, which can."
        )
    try:
        return _SCANS[suffix](archive, label_column)
    except InputError as error:
        return error
    except Exception as error:  # each library raises many types for a damaged file
        cause = f"cut short, or not a plain {suffix} file ({first_line(error)})"
        return Index(lost=[NamedMember(archive, "", problem=getattr(error, "strerror", None) or cause)])


def archive_of(path: Path) -> Path | None:
    """The archive that the path leads into, as `a.zip/mug/1.jpg` leads into `a.zip`."""
    text = str(path)
    for suffix in _INSIDE.finditer(text):
        archive = Path(text[: suffix.end()])
        if archive.is_file():
            return archive
    return None


def is_there(path: Path) -> bool:
    """Whether the path is on the disk, or leads into an archive that is."""
    return os.path.lexists(path) or archive_of(path) is not None


def files_at(paths: Iterable[Path], processes: Processes = ALONE) -> list[File]:
    """Each path, or the member that it names. An archive is scanned once, however many lead into it."""
    files: list[File] = []
    positions: dict[Path, list[int]] = defaultdict(list)
    for position, path in enumerate(paths):
        files.append(path)
        archive = archive_of(path)
        if archive is not None:
            positions[archive].append(position)

    archives = sorted(positions)
    members_of_each: Iterable[dict[str, NamedMember]]
    if processes.size > 1:
        members_of_each = map(_by_name, indices_of(archives, NO_LABELS, Reporter(quiet=True), processes))
    else:
        members_of_each = (
            _cached_members(one, one.stat().st_mtime_ns, one.stat().st_size) for one in archives
        )

    for archive, members in zip(archives, members_of_each, strict=True):
        # If the archive is damaged, that is the likely reason for a missing member.
        problem = members[""].problem if "" in members else ""
        for position in positions[archive]:
            name = "/".join(parts_of(str(files[position]).removeprefix(str(archive))))
            files[position] = members.get(name_key(name)) or NamedMember(archive, name, problem=problem)
    return files


def _by_name(index: Index) -> dict[str, NamedMember]:
    return {name_key(member.name): member for member in index.members()}


@functools.lru_cache(maxsize=8)
def _cached_members(archive: Path, changed_at: int, size: int) -> dict[str, NamedMember]:
    """A report asks for its pictures one at a time. The time and the size tell a rewritten file apart."""
    return _by_name(indices_of([archive], NO_LABELS, Reporter(quiet=True))[0])
