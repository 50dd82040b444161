"""Find the images in a folder, an archive or a list file, with whatever labels they come with."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from audoformer.data import archives
from audoformer.data.archives.members import Index
from audoformer.data.classes import UNLABELLED, ClassFinder, splits_called
from audoformer.data.columns import NO_LABELS, single_label
from audoformer.data.entries import (
    BESIDE_IMAGES,
    MAX_IMAGES,
    Entry,
    is_hidden,
    is_image_name,
    splits_in,
)
from audoformer.data.list_files import Listing, Row, read_list
from audoformer.data.locating import Parts, locate
from audoformer.data.sources import File
from audoformer.data.typed_labels import meanings
from audoformer.errors import InputError, naming, some_of
from audoformer.reporting import Reporter
from audoformer.runtime.processes import ALONE, Processes

# How far below a list its images are looked for. Its folder may be a home, with all else in it.
_SEARCH_DEPTH = 4


def is_frame(data: Any) -> bool:
    """Whether it is a pandas table."""
    return hasattr(data, "iloc") and hasattr(data, "to_csv")


def image_named(name: str) -> File:
    """The image that a run's predictions call so."""
    return archives.files_at([Path(name)])[0]


def list_images(
    data: Any,
    classes: Sequence[str] = (),
    reporter: Reporter | None = None,
    label_column: str | None = None,
    processes: Processes = ALONE,
) -> list[Entry]:
    """List a folder, a file or a pandas table. `classes` are the model's, if there is one yet."""
    text, data = (data.to_csv(lineterminator="\n"), "DataFrame.csv") if is_frame(data) else (None, data)
    # Links stay unresolved: a link's own place is what names its class.
    location = Path(os.path.normpath(Path(data).expanduser().absolute()))
    lister = _Lister(classes, reporter or Reporter(quiet=True), label_column, processes)
    try:
        if text is not None:
            entries = lister.from_list(_Table(location, text.encode(errors="surrogateescape")))
        elif location.is_dir():
            entries = lister.from_folder(location)
        elif is_image_name(location.name) and archives.is_there(location):
            entries = [Entry(image_named(str(location)), None)]
        elif archive := archives.archive_of(location):
            entries = lister.from_archives(
                archive.parent, [(archive.name,)], inside=location.relative_to(archive).parts
            )
        elif not location.exists():
            is_pattern = any(mark in location.name for mark in "*{")
            raise InputError(
                f"{data} does not exist." + " In place of a pattern, give the folder." * is_pattern
            )
        elif archives.is_archive_name(location.name):
            entries = lister.from_archives(location.parent, [(location.name,)])
            if not entries and location.suffix.lower() == ".parquet":  # then it is a table of paths
                entries = lister.from_list(_Table(location))
        else:
            entries = lister.from_list(_Table(location))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if not entries:
        raise InputError(f"{data} holds no images (JPEG, PNG, TIFF or others that Pillow reads).")
    return entries


class _Table(NamedTuple):
    file: Path
    content: bytes | None = None
    """If it is not on the disk."""
    members: Sequence[File] | None = None
    """The only images that it can name, if it is in an archive or beside some."""


@dataclass(frozen=True)
class _Lister:
    classes: Sequence[str]
    reporter: Reporter
    label_column: str | None
    processes: Processes

    def from_list(self, table: _Table, asked_for: bool = True) -> list[Entry]:
        file, content, members = table
        listing = read_list(file, self.classes, self.label_column, asked_for, content)
        rows, labels = listing.rows, meanings(file, listing, self.classes, self.reporter)
        if members is None:
            walked = _walk(file.parent, depth=_SEARCH_DEPTH)
            nearby = islice((parts for parts in walked if is_image_name(parts[-1])), MAX_IMAGES)
            paths = locate(file, rows, archives.is_there, nearby, self.reporter)
            files = archives.files_at(paths, self.processes)
        else:
            among = {Path(str(member)): member for member in members}
            below = (path.relative_to(file.parent).parts for path in among if file.parent in path.parents)
            files = [among.get(p, p) for p in locate(file, rows, among.__contains__, below, self.reporter)]
        pairs = zip(files, rows, strict=True)
        entries = [Entry(image, labels.get(row.label), (file, row.line)) for image, row in pairs]
        _doubt_rows(file, entries, self.classes, self.reporter)
        return entries

    def from_folder(self, root: Path) -> list[Entry]:
        walked = list(self.reporter.track(islice(_walk(root), MAX_IMAGES + 1), "Listing images"))
        if len(walked) > MAX_IMAGES:
            raise InputError(f"{root} holds more than the limit of {MAX_IMAGES:,} images.")
        found = [parts for parts in walked if is_image_name(parts[-1])]
        tables = [root.joinpath(*parts) for parts in walked if parts[-1] in BESIDE_IMAGES]
        packed = [p for p in walked if archives.is_archive_name(p[-1]) and p[-1] not in BESIDE_IMAGES]
        if packed and not found:
            return self.from_archives(root, packed, tables)
        if packed:
            names = some_of(["/".join(parts) for parts in packed], 3)
            self.reporter.say(f"{root} holds images, so its archives are not read: {names}.")
        if not tables and self.label_column not in (None, NO_LABELS):
            self.reporter.say(f"{root} has no {BESIDE_IMAGES[0]}, so --label-column does not apply to it.")
        entries = list(map(Entry, (root.joinpath(*parts) for parts in found), self._folder_labels(found)))
        return self._labelled_by(list(map(_Table, tables)), entries)

    def from_archives(
        self, root: Path, packed: list[Parts], beside: Sequence[Path] = (), inside: Parts = ()
    ) -> list[Entry]:
        """As if each were unpacked where it lies. `inside` is a folder in it, to take alone."""
        paths = [root.joinpath(*parts) for parts in packed]
        splits = {frozenset(splits_in("/".join(parts))) for parts in packed} - {frozenset()}
        if not self.classes and len(splits) > 1:  # a source would train on its own test images
            raise InputError(f"{root} holds archives of several splits: give those of one of them.")
        indices = archives.indices_of(paths, self.label_column, self.reporter, self.processes)
        if sum(len(index.images) for index in indices) > MAX_IMAGES:
            raise InputError(f"{root} holds more than the limit of {MAX_IMAGES:,} images.")
        found: list[Parts] = []
        members: list[File] = []
        tables, doubts = [_Table(file, None, members) for file in beside], []
        for parts, path, index in zip(packed, paths, indices, strict=True):
            start = "".join(f"{part}/" for part in inside)
            index.images = [image for image in index.images if image.name.startswith(start)]
            index.tables = {name: text for name, text in index.tables.items() if name.startswith(start)}
            if path.suffix.lower() != ".parquet":
                index.images.sort(key=lambda image: image.name.split("/"))
            found += [(*parts[:-1], *image.name.split("/")[len(inside) :]) for image in index.images]
            members += index.images
            tables += [_Table(path / name, text, index.images) for name, text in sorted(index.tables.items())]
            doubts += [f"{path}: {doubt}" for doubt in index.warnings]
        if doubts:
            self.reporter.warn(f"{some_of(doubts, 3)}.")
        entries = list(map(Entry, members, self._folder_labels(found)))
        entries = self._labelled_by(tables, self._with_labels(entries, self._stored_labels(paths, indices)))
        lost = [member for index in indices for member in index.lost]
        if lost and not entries:
            raise InputError(f"Cannot read {some_of([f'{member}: {member.problem}' for member in lost], 3)}.")
        # These are never read. With a label, they are reported as bad files wherever labels are required.
        label = next((entry.label for entry in entries if entry.label not in (None, UNLABELLED)), None)
        return entries + [Entry(member, label) for member in lost]

    def _folder_labels(self, found: list[Parts]) -> list[str | None]:
        level, finder = 0, ClassFinder(self.classes)
        while _holds_classes(found, level, finder):
            level += 1
        return [parts[level] if len(parts) > level + 1 else None for parts in found]

    def _stored_labels(self, paths: list[Path], indices: list[Index]) -> dict[File, Entry]:
        """From Parquet's columns and WebDataset's files. Numbers have one meaning in all the shards."""
        entries: dict[File, Entry] = {}
        typed: dict[File, Row] = {}
        for path, index in zip(paths, indices, strict=True):
            with naming(path):
                for image in (image for image in index.images if index.labels.get(image.name)):
                    if index.has_class_names:
                        entries[image] = Entry(image, index.labels[image.name])
                    else:
                        typed[image] = Row(0, image.name, single_label(index.labels[image.name]))
        heading = next((index.heading for index in indices if index.heading), None)
        labels = meanings(paths[0], Listing(list(typed.values()), heading), self.classes, self.reporter)
        entries |= {
            image: Entry(image, labels[row.label]) for image, row in typed.items() if row.label in labels
        }
        _doubt_rows(paths[0], list(entries.values()), self.classes, self.reporter)
        return entries

    def _labelled_by(self, tables: list[_Table], entries: list[Entry]) -> list[Entry]:
        """The images, with the labels of the tables that came with them."""
        listed: dict[File, Entry] = {}
        for table in tables:
            try:
                rows = self.from_list(table, asked_for=False)
                listed |= {entry.path: entry for entry in rows if entry.label is not None}
            except InputError as error:
                if self.label_column not in (None, NO_LABELS):
                    raise
                self.reporter.warn(f"Not taking labels from {error}")
        if not (count := sum(entry.path in listed for entry in entries) if listed else 0):
            return entries
        names = [str(table.file) for table in tables]
        self.reporter.say(f"{count:,} of {len(entries):,} images take their labels from {some_of(names, 3)}.")
        if absent := sorted(map(str, listed.keys() - {entry.path for entry in entries})):
            count, name = len(absent), tables[0].file.name
            self.reporter.warn(f"{count:,} images that {name} labels are not there: {some_of(absent, 3)}.")
        return self._with_labels(entries, listed)

    def _with_labels(self, entries: list[Entry], listed: Mapping[File, Entry]) -> list[Entry]:
        """An image that is not listed keeps its folder's label only if that is a class."""
        if not listed:
            return entries
        known = {*self.classes, *(entry.label for entry in listed.values())}
        return [listed.get(e.path, e if e.label in known else e._replace(label=None)) for e in entries]


def _doubt_rows(file: Path, entries: list[Entry], classes: Sequence[str], reporter: Reporter) -> None:
    first: dict[File, str | int] = {}
    if twice := [e for e in entries if e.label is not None and first.setdefault(e.path, e.label) != e.label]:
        names = some_of(list(dict.fromkeys(entry.place.name for entry in twice)), 3)
        reporter.warn(f"{file.name} gives some images several labels, and each counts: {names}.")
    if not (known := set(classes)):
        return
    words = [entry for entry in entries if isinstance(entry.label, str) and not entry.label.isdecimal()]
    numbers = sum(isinstance(e.label, str) and e.label.isdecimal() and e.label not in known for e in entries)
    if 0 < len(words) < numbers:
        reporter.warn(f"{words[0].origin}: {words[0].label!r} is no number, so no label is taken for one.")
    _compare_numbers_with_folders(entries, list(classes), reporter)


def _compare_numbers_with_folders(entries: list[Entry], classes: list[str], reporter: Reporter) -> None:
    """A list that counts from 1, or in another library's order, shows in the folders of its images."""
    numbered = [
        (entry.label, entry.place.parent.name)
        for entry in entries
        if isinstance(entry.label, int) and 0 <= entry.label < len(classes)
    ]
    finder = ClassFinder(classes)
    matches = {folder: finder.matches(folder) for folder in {folder for _, folder in numbered}}
    if moved := [(at, folder) for at, folder in numbered if matches[folder] and at not in matches[folder]]:
        at, folder = moved[0]
        reporter.warn(
            f"The list's numbers give {len(moved):,} images a class other than their folder's: {at} is the "
            f"model's '{classes[at]}', not '{folder}'. If it counts otherwise, give names or the folder."
        )
    elif min((at for at, _ in numbered), default=0) == 1 and not any(matches.values()):
        reporter.warn(
            f"No label is 0, and 1 is taken for the model's second class, '{classes[1]}'. If the list counts "
            "from 1, or has -1 for a class, give names."
        )


def _holds_classes(found: list[Parts], level: int, finder: ClassFinder) -> bool:
    """Whether the classes are below this level: by their names, in one folder such as `images`, or in splits.

    A source's splits are left to be refused, or it would train on its own test images.
    """
    names, below = ({parts[at] for parts in found if len(parts) > at + 1} for at in (level, level + 1))
    if not below or any(map(finder.matches, names)):
        return False
    if finder.names_most_of(sorted(below)):
        return True
    has_no_strays = all(len(parts) > level + 1 for parts in found)
    return has_no_strays and (len(names) == 1 or bool(finder.classes and splits_called(names)))


def _walk(
    folder: Path, parts: Parts = (), above: frozenset[Path] = frozenset(), depth: int | None = None
) -> Iterator[Parts]:
    """Images, archives and files of labels. With a `depth` it is a search, which skips locked folders."""
    real = folder.resolve()
    if real in above or (depth is not None and len(parts) > depth):  # a link may lead back up
        return
    children = []
    with suppress(*[OSError] * (depth is not None)), os.scandir(folder) as scan:
        children = sorted(scan, key=lambda child: child.name)
    for child in children:
        if is_hidden(child.name):
            continue
        if child.is_dir():
            yield from _walk(folder / child.name, (*parts, child.name), above | {real}, depth)
        elif is_image_name(child.name) or child.name in BESIDE_IMAGES or archives.is_archive_name(child.name):
            yield (*parts, child.name)
