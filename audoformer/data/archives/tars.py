"""Tar files, which are read without unpacking. `webdataset` finds the samples and labels in a shard."""

import posixpath
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from audoformer.data.archives import webdataset
from audoformer.data.archives.members import Index, NamedMember, UniqueNames
from audoformer.data.entries import is_image_name
from audoformer.errors import InputError

_MAX_PADDING_BYTES = 2**22


@dataclass(eq=False, kw_only=True)
class TarMember(NamedMember):
    offset: int

    def _content(self) -> bytes:
        with self.archive.open("rb") as file:
            file.seek(self.offset)
            tar = tarfile.TarFile(fileobj=file)
            info = tar.next()
            if info is None or not info.isreg() or info.size != self.size:
                raise InputError("the archive has changed since it was listed")
            return tar.fileobject(tar, info).read()


def scan(archive: Path, label_column: str | None) -> Index:
    index = Index()
    other_files = []
    for member in _members(archive, index):
        index.add(member)
        if member.name and not is_image_name(member.name):
            other_files.append(member)
    # A lost member without a name stands for the rest of the archive.
    is_truncated = any(not lost.name for lost in index.lost)
    webdataset.read_samples(index, other_files, label_column, is_truncated)
    return index


def _members(archive: Path, index: Index) -> Iterator[NamedMember]:
    """The files, and then the links. A link leads to another member, never to the disk."""
    names = UniqueNames(index)
    files: dict[str, NamedMember] = {}
    links: list[tuple[str, str]] = []
    for info in _headers(archive, index):
        name = "" if info.isdir() else names.name_for(info.name)
        if info.issym():
            links.append((name, posixpath.join(posixpath.dirname(info.name), info.linkname)))
        elif info.islnk():
            links.append((name, info.linkname))
        else:
            problem = "" if info.isreg() else "not a regular file"
            member = TarMember(archive, name, size=info.size, problem=problem, offset=info.offset)
            files[posixpath.normpath(info.name)] = member
            yield member

    nowhere = NamedMember(archive, "", problem="a link to no file of the archive")
    for name, target in links:
        link = replace(files.get(posixpath.normpath(target), nowhere), name=name)
        if link.problem and name and not is_image_name(name):  # an image is reported as a bad file
            index.warnings.append(f"the link {name} is not followed")
        yield link


def _headers(archive: Path, index: Index) -> Iterator[tarfile.TarInfo]:
    """Each member's header. tarfile stops silently at a damaged one, so the closing zeros are checked."""
    count = 0
    with archive.open("rb") as file:
        tar = tarfile.TarFile(fileobj=file, encoding="utf-8")
        try:
            for info in iter(tar.next, None):
                if info.size < 0:
                    break
                tar.members.clear()  # type: ignore[attr-defined]  # or it would keep millions of headers
                count += 1
                yield info
            file.seek(tar.offset)
            padding = file.read(_MAX_PADDING_BYTES)
        except tarfile.ReadError:
            padding = b""
    ends_in_zeros = tarfile.BLOCKSIZE <= len(padding) < _MAX_PADDING_BYTES and not padding.strip(b"\0")
    if not ends_in_zeros:
        index.lost.append(NamedMember(archive, "", problem=f"cut short or damaged after {count:,} members"))
