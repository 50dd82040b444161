"""Find the images in a folder, an archive or a list file, with whatever labels they come with."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from audoformer.data import archives
from audoformer.data.archives.members import Index, NamedMember
from audoformer.data.classes import UNLABELLED, ClassFinder
from audoformer.data.columns import CLS_FILES, NO_LABELS, label_headings, read_labels
from audoformer.data.entries import BESIDE_IMAGES, MAX_IMAGES, Entry, is_image_name, splits_in
from audoformer.data.folders import Parts, folder_labels, walk
from audoformer.data.list_files import Listing, Row, read_list
from audoformer.data.locating import locate
from audoformer.data.numbered_labels import resolve_numbers
from audoformer.data.sources import File
from audoformer.data.tables import Table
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
    """The file, or the member of an archive, that has this name in a run's predictions."""
    return archives.files_at([Path(name)])[0]


def list_images(
    data: Any,
    classes: Sequence[str] = (),
    reporter: Reporter | None = None,
    label_column: str | None = None,
    processes: Processes = ALONE,
) -> list[Entry]:
    """List a folder, a file or a pandas table. `classes` are the model's, and empty for a source."""
    lister = _Lister(classes, reporter or Reporter(quiet=True), label_column, processes)
    try:
        if is_frame(data):
            content = data.to_csv(lineterminator="\n").encode(errors="surrogateescape")
            data = "DataFrame.csv"
            entries = lister.from_list(_ListFile(Path(data).absolute(), content))
        else:
            entries = lister.from_path(data)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if not entries:
        raise InputError(f"{data} holds no images (JPEG, PNG, TIFF or others that Pillow reads).")
    return entries


class _ListFile(NamedTuple):
    path: Path
    content: bytes | None = None
    """Its bytes, if it is not on the disk."""
    members: Sequence[File] | None = None
    """If it is in an archive or beside some, their images, which are the only ones that it can name."""


@dataclass(frozen=True)
class _Lister:
    """Holds the arguments of `list_images`, which every way of listing needs."""

    classes: Sequence[str]
    reporter: Reporter
    label_column: str | None
    processes: Processes

    @property
    def _names_a_column(self) -> bool:
        return self.label_column not in (None, NO_LABELS)

    def from_path(self, given: str | os.PathLike[str]) -> list[Entry]:
        # Links stay unresolved: a link's own place is what names its class.
        path = Path(os.path.normpath(Path(given).expanduser().absolute()))
        if path.is_dir():
            return self.from_folder(path)
        if is_image_name(path.name) and archives.is_there(path):
            return [Entry(image_named(str(path)), None)]
        archive = archives.archive_of(path)
        if archive is not None:
            return self.from_archives(archive.parent, [archive], inside=path.relative_to(archive).parts)
        if not path.exists():
            is_pattern = "*" in path.name or "{" in path.name
            hint = " In place of a pattern, give the folder." if is_pattern else ""
            raise InputError(f"{given} does not exist.{hint}")
        if archives.is_archive_name(path.name):
            entries = self.from_archives(path.parent, [path])
            if entries or path.suffix.lower() != ".parquet":  # Parquet without images may list some
                return entries
        return self.from_list(_ListFile(path))

    def from_folder(self, root: Path) -> list[Entry]:
        found = list(self.reporter.track(islice(walk(root), MAX_IMAGES + 1), "Listing images"))
        _require_image_count(root, len(found))
        images, label_files, packed = [], [], []
        for parts in found:
            if is_image_name(parts[-1]):
                images.append(parts)
            elif parts[-1] in BESIDE_IMAGES:
                label_files.append(root.joinpath(*parts))
            else:
                packed.append(root.joinpath(*parts))

        if packed and not images:
            return self.from_archives(root, packed, label_files)
        if packed:
            names = some_of([archive.relative_to(root).as_posix() for archive in packed], 3)
            self.reporter.say(f"{root} holds images, so its archives are not read: {names}.")
        if self._names_a_column and not label_files:
            self.reporter.say(f"{root} has no {BESIDE_IMAGES[0]}, so --label-column does not apply to it.")
        labels = folder_labels(images, self.classes)
        entries = [Entry(root.joinpath(*parts), label) for parts, label in zip(images, labels, strict=True)]
        return self._with_label_files(entries, [_ListFile(file) for file in label_files])

    def from_list(self, file: _ListFile, asked_for: bool = True) -> list[Entry]:
        listing = read_list(file.path, self.classes, self.label_column, asked_for, file.content)
        labels = meanings(file.path, listing, self.classes, self.reporter)
        images = self._images_named(file, listing.rows)
        entries = [
            Entry(image, labels.get(row.label), (file.path, row.line))
            for image, row in zip(images, listing.rows, strict=True)
        ]
        _warn_of_doubtful_labels(file.path, entries, self.classes, self.reporter)
        return resolve_numbers(entries, listing.heading, [file.path.parent], self.classes, self.reporter)

    def _images_named(self, file: _ListFile, rows: Sequence[Row]) -> list[File]:
        """The file or the archive's member that each row of a list names."""
        folder = file.path.parent
        if file.members is None:
            nearby = (parts for parts in walk(folder, _SEARCH_DEPTH) if is_image_name(parts[-1]))
            paths = locate(file.path, rows, archives.is_there, islice(nearby, MAX_IMAGES), self.reporter)
            return archives.files_at(paths, self.processes)
        members = {Path(str(member)): member for member in file.members}
        nearby = (path.relative_to(folder).parts for path in members if folder in path.parents)
        paths = locate(file.path, rows, lambda path: path in members, nearby, self.reporter)
        return [members.get(path, path) for path in paths]

    def from_archives(
        self, root: Path, paths: list[Path], beside: Sequence[Path] = (), inside: Parts = ()
    ) -> list[Entry]:
        """List the archives below `root` as if each were unpacked where it lies.

        `beside` are label files on the disk. `inside` is a folder in the archive, to take alone.
        """
        splits = {splits_in(path.relative_to(root).as_posix()) for path in paths} - {frozenset()}
        if not self.classes and len(splits) > 1:  # a source would train on its own test images
            raise InputError(f"{root} holds archives of several splits: give those of one of them.")
        scanned = archives.indices_of(paths, self.label_column, self.reporter, self.processes)
        indices = {path: index.narrowed_to(inside) for path, index in zip(paths, scanned, strict=True)}
        _require_image_count(root, sum(len(index.images) for index in indices.values()))
        warnings = [f"{path}: {warning}" for path, index in indices.items() for warning in index.warnings]
        if warnings:
            self.reporter.warn(f"{some_of(warnings, 3)}.")
        masks = [mask.name for index in indices.values() for mask in index.masks]
        if masks:
            self.reporter.say(f"Each sample of a shard gives one image. Left out: {some_of(masks, 3)}.")

        members: list[NamedMember] = []
        unpacked: list[Parts] = []
        label_files = [_ListFile(file, None, members) for file in beside]
        for path, index in indices.items():
            folder = path.parent.relative_to(root).parts
            members += index.images
            unpacked += [(*folder, *image.name.split("/")[len(inside) :]) for image in index.images]
            for name, content in sorted(index.label_files.items()):
                label_files.append(_ListFile(path / name, content, index.images))

        # Labels come from the folders, then from the archives' own columns, then from label files.
        entries = list(map(Entry, members, folder_labels(unpacked, self.classes)))
        entries = self._with_labels(entries, self._stored_labels(indices))
        entries = self._with_label_files(entries, label_files)
        for path, index in indices.items():
            self._require_legible_classes(path, index, entries)
        for path, index in indices.items():
            if index.lists_files:
                entries += self.from_list(_ListFile(path))
        return _with_lost_members(entries, [member for index in indices.values() for member in index.lost])

    def _stored_labels(self, indices: Mapping[Path, Index]) -> dict[File, Entry]:
        """The labelled entries that Parquet's columns and WebDataset's label files give."""
        # Shards of one kind are read as one table, so that a column and a number mean the same in all.
        kinds: dict[tuple[str, frozenset[str]], list[Path]] = defaultdict(list)
        for path, index in indices.items():
            if index.table.columns:
                kinds[path.suffix.lower(), index.table.class_name_columns].append(path)

        entries: list[Entry] = []
        for shards in kinds.values():
            images = [image for shard in shards for image in indices[shard].images]
            table = Table.concatenated([indices[shard].table for shard in shards])
            entries += self._labels_in(shards[0], table, images)
        return {entry.path: entry for entry in entries}

    def _labels_in(self, shard: Path, table: Table, images: list[NamedMember]) -> list[Entry]:
        """The labelled entries of a table that has a row for each image. Messages name the `shard`."""
        try:
            with naming(shard):
                column = read_labels(table, ClassFinder(self.classes), self.label_column, asked_for=False)
        except InputError as error:
            if self.label_column or table.class_name_columns or label_headings(table.columns):
                raise
            self.reporter.say(f"Not taking labels from {error}")  # its columns may be captions or sizes
            return []

        rows = [Row(0, image.name, label) for image, label in zip(images, column.cells, strict=True)]
        heading = None if column.heading == CLS_FILES else column.heading  # `.cls` is an index by convention
        listing = Listing(rows, heading, column.heading in table.class_name_columns)
        labels = meanings(shard, listing, self.classes, self.reporter)
        entries = [
            Entry(image, labels[label])
            for image, label in zip(images, column.cells, strict=True)
            if label in labels
        ]
        _warn_of_doubtful_labels(shard, entries, self.classes, self.reporter)
        folders = [shard.parent, shard.parent.parent]  # shards often lie in a folder for their split
        return resolve_numbers(entries, heading, folders, self.classes, self.reporter)

    def _require_legible_classes(self, archive: Path, index: Index, entries: list[Entry]) -> None:
        """Garbled names do no harm, unless they would become classes or fail to match the model's."""
        if not index.garbled_names:
            return
        problem = (
            f"{archive}: its names are in a local encoding such as GBK or Shift JIS, not in UTF-8, so they "
            "read as garbled text. Unpack it with that encoding, as `unzip -O GBK` does, and give the folder."
        )
        needs_names = not self.classes or not all(name.isascii() for name in self.classes)
        has_garbled_class = any(entry.label in index.garbled_names for entry in entries)
        if has_garbled_class and needs_names and self.label_column != NO_LABELS:
            raise InputError(problem)
        self.reporter.warn(problem)

    def _with_label_files(self, entries: list[Entry], files: list[_ListFile]) -> list[Entry]:
        """The entries, labelled by the files that came with them, such as `metadata.csv`."""
        listed: dict[File, Entry] = {}
        for file in files:
            try:
                rows = self.from_list(file, asked_for=False)
            except InputError as error:
                if self._names_a_column:
                    raise
                self.reporter.warn(f"Not taking labels from {error}")
            else:
                listed.update({entry.path: entry for entry in rows if entry.label is not None})
        if not listed:
            return entries

        present = {entry.path for entry in entries}
        count = len(listed.keys() & present)
        if count == 0:
            return entries
        names = some_of([str(file.path) for file in files], 3)
        self.reporter.say(f"{count:,} of {len(entries):,} images take their labels from {names}.")
        absent = sorted(str(path) for path in listed.keys() - present)
        if absent:
            name = files[0].path.name
            self.reporter.warn(
                f"{len(absent):,} images that {name} labels are not there: {some_of(absent, 3)}."
            )
        return self._with_labels(entries, listed)

    def _with_labels(self, entries: list[Entry], listed: Mapping[File, Entry]) -> list[Entry]:
        """The entries with the `listed` labels. Others keep their folder's label only if it is a class."""
        if not listed:
            return entries
        known = {*self.classes, *(entry.label for entry in listed.values())}
        labelled = []
        for entry in entries:
            if entry.path in listed:
                labelled.append(listed[entry.path])
            elif entry.label in known:
                labelled.append(entry)
            else:
                labelled.append(entry._replace(label=None))
        return labelled


def _require_image_count(root: Path, count: int) -> None:
    if count > MAX_IMAGES:
        raise InputError(f"{root} holds more than the limit of {MAX_IMAGES:,} images.")


def _with_lost_members(entries: list[Entry], lost: list[NamedMember]) -> list[Entry]:
    """Add what could not be listed, so that it is reported with the other bad files."""
    if lost and not entries:
        problems = [f"{member}: {member.problem}" for member in lost]
        raise InputError(f"Cannot read {some_of(problems, 3)}.")
    # They borrow a label, or a source would be refused for unlabelled images and not for bad ones.
    label = next((entry.label for entry in entries if entry.label not in (None, UNLABELLED)), None)
    return entries + [Entry(member, label) for member in lost]


def _warn_of_doubtful_labels(
    file: Path, entries: list[Entry], classes: Sequence[str], reporter: Reporter
) -> None:
    """Warn of an image with two labels, and of a stray word that turns a column of numbers into names."""
    first_labels: dict[File, str | int] = {}
    conflicting = []
    for entry in entries:
        if entry.label is not None and first_labels.setdefault(entry.path, entry.label) != entry.label:
            conflicting.append(entry.place.name)
    if conflicting:
        names = some_of(list(dict.fromkeys(conflicting)), 3)
        reporter.warn(f"{file.name} gives some images several labels, and each counts: {names}.")

    known = set(classes)
    words = []
    unknown_numbers = 0
    for entry in entries:
        if isinstance(entry.label, str) and not entry.label.isdecimal():
            words.append(entry)
        elif isinstance(entry.label, str) and entry.label not in known:
            unknown_numbers += 1
    if known and 0 < len(words) < unknown_numbers:
        reporter.warn(f"{words[0].origin}: {words[0].label!r} is no number, so no label is taken for one.")
