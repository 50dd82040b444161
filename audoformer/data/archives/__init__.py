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
    """Each process scans its own share of the archives, if all see the same ones."""
    seen = [(archive.name, archive.stat().st_size) for archive in archives]
    if any(theirs != seen for theirs in processes.collect(seen)) or len(archives) < processes.size:
        processes = ALONE
    own = reporter.track(processes.own(len(archives)), "Listing archives")
    indices = []
    for archive, index in zip(
        archives, processes.merge([_scanned(archives[at], label_column) for at in own]), strict=True
    ):
        if isinstance(index, InputError):
            with naming(archive):
                raise index
        for member in (*index.images, *index.lost):
            member.archive = archive  # another machine may mount it elsewhere
        indices.append(index)
    return indices


def _scanned(archive: Path, label_column: str | None) -> Index | InputError:
    """An error is returned, so that every process raises it and none waits."""
    index, suffix = Index(), archive.suffix.lower()
    if suffix in _DECOMPRESSORS:
        command = f"{_DECOMPRESSORS[suffix]} {shlex.quote(str(archive))}"
        return InputError(
            f"a compressed tar cannot be read in place. `{command}` makes it a .tar, which can."
        )
    try:
        _SCANS[suffix](archive, index, label_column)
    except InputError as error:
        return error
    except ImportError:
        return InputError("Parquet needs pyarrow: `pip install pyarrow`.")
    except Exception as error:  # each library raises many types for a damaged file
        cause = f"cut short, or not a plain {suffix} file ({first_line(error)})"
        return Index(lost=[NamedMember(archive, "", problem=getattr(error, "strerror", None) or cause)])
    return index


def archive_of(path: Path) -> Path | None:
    """The archive that the path leads into."""
    text = str(path)
    return next(filter(Path.is_file, (Path(text[: end.end()]) for end in _INSIDE.finditer(text))), None)


def is_there(path: Path) -> bool:
    """Whether it is on the disk, or leads into an archive that is."""
    return os.path.lexists(path) or archive_of(path) is not None


def files_at(paths: Iterable[Path], processes: Processes = ALONE) -> list[File]:
    """Each path, or the member that it names. An archive is scanned once, however many lead into it."""
    files: list[File] = []
    wanted: dict[Path, list[int]] = defaultdict(list)
    for at, path in enumerate(paths):
        files.append(path)
        if archive := archive_of(path):
            wanted[archive].append(at)
    archives = sorted(wanted)
    found: Iterable[dict[str, NamedMember]]
    if processes.size > 1:
        found = map(_by_name, indices_of(archives, NO_LABELS, Reporter(quiet=True), processes))
    else:
        found = (_remembered(one, one.stat().st_mtime_ns, one.stat().st_size) for one in archives)
    for archive, members in zip(archives, found, strict=True):
        problem = members[""].problem if "" in members else ""
        for at in wanted[archive]:
            name = "/".join(parts_of(str(files[at]).removeprefix(str(archive))))
            files[at] = members.get(name_key(name)) or NamedMember(archive, name, problem=problem)
    return files


def _by_name(index: Index) -> dict[str, NamedMember]:
    return {name_key(member.name): member for member in (*index.lost, *index.images)}


@functools.lru_cache(maxsize=8)
def _remembered(archive: Path, changed_at: int, size: int) -> dict[str, NamedMember]:
    """A report asks for its pictures one at a time."""
    return _by_name(indices_of([archive], NO_LABELS, Reporter(quiet=True))[0])
