"""What the three kinds of archive share: a member, its name, and the index that a scan fills."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from audoformer.data.entries import BESIDE_IMAGES, MAX_IMAGES, is_hidden, is_image_name
from audoformer.data.sources import Member
from audoformer.data.tables import Table
from audoformer.errors import InputError, first_line

MAX_MEMBER_BYTES = 2**28
TOO_LARGE = f"larger than the limit of {MAX_MEMBER_BYTES // 2**20} MiB for a file in an archive"


@dataclass(eq=False)
class NamedMember(Member):
    """A file in an archive. It holds nothing open, so it can go to any thread or process.

    Each format's subclass reads the content. This class itself stands for a file that cannot be read.
    """

    archive: Path
    name: str
    """Unique in its archive, and never looked up on the disk. Empty if it stands for the whole archive."""
    position: int = 0
    size: int = 0
    problem: str = ""
    """Why it cannot be read, if listing has shown that."""

    def __str__(self) -> str:
        return f"{self.archive}/{self.name}" if self.name else str(self.archive)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NamedMember) and (self.name, self.archive) == (other.name, other.archive)

    def __hash__(self) -> int:
        return hash((self.name, self.archive))

    def sort_key(self) -> list[str] | list[int]:
        """What orders the members of one archive: by default their paths, as in a folder."""
        return self.name.split("/")

    def read_bytes(self) -> bytes:
        if self.problem:
            raise InputError(self.problem)
        if self.size > MAX_MEMBER_BYTES:
            raise InputError(TOO_LARGE)
        try:
            return self._content()
        except (OSError, InputError):
            raise
        except Exception as error:  # each decompressor has its own type
            raise InputError(f"damaged or cut short ({first_line(error)})") from error

    def _content(self) -> bytes:
        raise InputError("not in the archive")


@dataclass
class Index:
    """What one scan of an archive finds."""

    images: list[NamedMember] = field(default_factory=list)
    table: Table = field(default_factory=lambda: Table({}, []))
    """Parquet's other columns, or the content of WebDataset's label files, with a row for each image."""
    masks: list[NamedMember] = field(default_factory=list)
    """The images that accompany a WebDataset sample's own. They are read only if a list names them."""
    label_files: dict[str, bytes] = field(default_factory=dict)
    """The content of files such as `metadata.csv`, by name."""
    lost: list[NamedMember] = field(default_factory=list)
    """Stand-ins for what could not be listed. They are reported with the other bad files."""
    lists_files: bool = False
    """Whether it is Parquet whose image column has only the paths of files on the disk."""
    garbled_names: set[str] = field(default_factory=set)
    """The names of a zip's files and folders that are in an encoding which the zip does not state."""
    warnings: list[str] = field(default_factory=list)

    def add(self, member: NamedMember) -> None:
        """Keep the member if it is an image or a label file."""
        if is_image_name(member.name):
            member.position = len(self.images)
            self.images.append(member)
            require_image_count(len(self.images))
        elif member.name.rpartition("/")[2] in BESIDE_IMAGES:
            self.label_files[member.name] = self.content_of(member)

    def members(self) -> list[NamedMember]:
        return [*self.lost, *self.masks, *self.images]

    def content_of(self, member: NamedMember) -> bytes:
        """The member's bytes. If they cannot be read, it counts as lost and they are empty."""
        try:
            return member.read_bytes()
        except (InputError, OSError) as error:
            self.lost.append(NamedMember(member.archive, member.name, problem=str(error)))
            return b""

    def narrowed_to(self, folder: Sequence[str]) -> "Index":
        """Only what lies below a folder in the archive, in the order that walking it on a disk would give."""
        prefix = "".join(f"{part}/" for part in folder)
        rows = [row for row, image in enumerate(self.images) if image.name.startswith(prefix)]
        rows.sort(key=lambda row: self.images[row].sort_key())
        return replace(
            self,
            images=[self.images[row] for row in rows],
            table=self.table.take(rows) if self.table.columns else self.table,
            label_files={name: text for name, text in self.label_files.items() if name.startswith(prefix)},
        )


class UniqueNames:
    """Gives members the names that unpacking would, except that a second `a.jpg` is kept, as `a~2.jpg`."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._uses: Counter[str] = Counter()

    def name_for(self, stored: str) -> str:
        """The member's name, or an empty one for a hidden file."""
        parts = parts_of(stored)
        if not parts or any(map(is_hidden, parts)):
            return ""
        wanted = "/".join(parts)
        name = wanted
        while name_key(name) in self._uses:
            self._uses[name_key(name)] += 1
            number = self._uses[name_key(name)]
            name = re.sub(r"(\.[^/]*)?$", rf"~{number}\1", name, count=1)  # before the first dot
        self._uses[name_key(name)] = 1
        if name != wanted and is_image_name(name) and not self._index.warnings:
            self._index.warnings.append(f"some names come more than once, and each counts, as {name} does")
        return name


def parts_of(stored: str) -> list[str]:
    """The names along a stored path. Some Windows programs write backslashes."""
    return [part for part in re.split(r"[/\\]", stored) if part not in ("", ".", "..")]


def name_key(name: str) -> str:
    """What two spellings of one accented name share."""
    return unicodedata.normalize("NFC", name)


def require_image_count(count: int) -> None:
    if count > MAX_IMAGES:
        raise InputError(f"it holds more than the limit of {MAX_IMAGES:,} images.")
