"""Zip files. `ZipFile` lists one once; a member is then read from its own offset."""

import io
import re
import struct
import zipfile
from dataclasses import dataclass
from pathlib import Path

from audoformer.data.archives.members import Index, NamedMember, UniqueNames, parts_of

_ENCRYPTED_FLAG = 0x1
_UTF_8_FLAG = 0x800
_LOCAL_HEADER = struct.Struct("<26x2H")  # only its last two fields: the lengths of the name and the extras
_DEFLATE_64 = 9
_SUPPORTED_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
# zipfile bounds what deflate puts out, but expands all the bzip2 or LZMA input that it takes in one step.
_SMALL_STEP = 64
# Read as code page 437, other encodings give box drawings and symbols, and Japanese katakana gives `â?â?`.
_GARBLED = re.compile(r"[^\x00-\x7f\xc0-\xff°µªº]|÷|â.â.")


@dataclass(eq=False, kw_only=True)
class ZipMember(NamedMember):
    offset: int
    method: int
    stored_size: int
    crc: int

    def _content(self) -> bytes:
        """At most the declared size: a member that inflates further fails its checksum."""
        info = zipfile.ZipInfo(self.name)
        info.compress_type = self.method
        info.compress_size = self.stored_size
        info.file_size = self.size
        info.CRC = self.crc
        is_bounded = self.method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        step = self.size + 1 if is_bounded else _SMALL_STEP
        with self.archive.open("rb") as file:
            file.seek(self.offset)
            name_length, extra_length = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
            file.seek(name_length + extra_length, io.SEEK_CUR)
            with zipfile.ZipExtFile(file, "r", info) as stream:
                stream.MIN_READ_SIZE = _SMALL_STEP
                return b"".join(iter(lambda: stream.read1(step), b""))


def scan(archive: Path, label_column: str | None) -> Index:
    """List a zip. It has no columns, so `label_column` is not needed."""
    with zipfile.ZipFile(archive) as opened:
        infos = sorted(opened.infolist(), key=lambda info: info.header_offset)
    index = Index()
    names = UniqueNames(index)
    legacy = _legacy_names(infos)
    in_utf_8 = _as_utf_8(legacy)

    for info in infos:
        if info.filename.endswith(("/", "\\")):
            continue
        name = names.name_for(in_utf_8.get(info.filename, info.filename))
        if info.filename in legacy and not in_utf_8:
            index.garbled_names.update(part for part in parts_of(name) if _GARBLED.search(part))
        member = ZipMember(
            archive,
            name,
            size=info.file_size,
            problem=_problem_with(info),
            offset=info.header_offset,
            method=info.compress_type,
            stored_size=info.compress_size,
            crc=info.CRC,
        )
        index.add(member)
    return index


def _legacy_names(infos: list[zipfile.ZipInfo]) -> set[str]:
    """The names beyond ASCII whose encoding the zip does not state. zipfile reads them as code page 437."""
    names = set()
    for info in infos:
        # From Python 3.12, zipfile takes the name from an extra field in Unicode, if there is one.
        has_unicode_field = parts_of(info.filename) != parts_of(info.orig_filename)
        if not (info.filename.isascii() or info.flag_bits & _UTF_8_FLAG or has_unicode_field):
            names.add(info.filename)
    return names


def _as_utf_8(legacy_names: set[str]) -> dict[str, str]:
    """Each name read again as UTF-8, which macOS and Linux write without saying so.

    Empty unless all of them are UTF-8: a few short names in GBK are valid UTF-8 by chance.
    """
    try:
        return {name: name.encode("cp437").decode() for name in legacy_names}
    except UnicodeError:
        return {}


def _problem_with(info: zipfile.ZipInfo) -> str:
    if info.flag_bits & _ENCRYPTED_FLAG:
        return "encrypted; unpack it with its password"
    if info.compress_type in _SUPPORTED_METHODS:
        return ""
    method = "Deflate64" if info.compress_type == _DEFLATE_64 else f"method {info.compress_type}"
    return f"compressed with {method}, which is not supported; unpack the zip and give the folder"
