"""Read lists of images: `path label` lines, or a table of paths and class names."""

import csv
import io
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from audoformer.data.entries import IMAGE_SUFFIX, MAX_IMAGES, Entry, class_key, is_image_name
from audoformer.errors import InputError
from audoformer.files import read_text

_MAX_BYTES = 2**30
_LINE = re.compile(rf'"?(.+{IMAGE_SUFFIX})"?(?:[\s,;]+(.*))?', re.IGNORECASE)
_LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "target")


def read_list(file: Path, classes: Collection[str]) -> list[Entry]:
    try:
        text = read_text(file, _MAX_BYTES)
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    if text.count("\n") > MAX_IMAGES + 1:
        raise InputError(f"{file} has more than the limit of {MAX_IMAGES:,} lines.")
    rows: list[tuple[str, str | int | None]]
    if file.suffix.lower() in (".csv", ".tsv"):
        rows = list(_table_rows(file, text))
        names = {label for _, label in rows if label is not None}
        # A table's numbers are names where the classes are named so, as digits' are.
        known = classes or {Path(path.replace("\\", "/")).parent.name for path, _ in rows}
        numbered = not names <= set(known)
    else:
        rows = list(_line_rows(file, text))
        numbered = True
    if numbered and all(re.fullmatch(r"-?\d{1,18}", str(label)) for _, label in rows if label is not None):
        rows = [(path, None if label is None else int(label)) for path, label in rows]
    return [
        Entry(Path(os.path.normpath(file.parent / path.replace("\\", "/"))), label) for path, label in rows
    ]


def _line_rows(file: Path, text: str) -> Iterator[tuple[str, str | None]]:
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        if match := _LINE.fullmatch(line):
            path, label = match.groups()
            yield path, label or None
        elif line and not line.startswith("#"):
            raise InputError(f"{file}, line {number}: expected `image label` or `image`, not {line[:80]!r}.")


def _table_rows(file: Path, text: str) -> Iterator[tuple[str, str | None]]:
    # The separator is the one that splits the first image's path from its neighbours.
    after = re.search(rf'{IMAGE_SUFFIX}"? *([,;\t]|$)', text, re.IGNORECASE | re.MULTILINE)
    if after is None:
        raise InputError(f"{file} has no column of image paths.")
    separator = after[1] or max(",;\t", key=text[: after.end()].count)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    heading: list[str] = []
    columns = None
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if not any(cells):
                continue
            if columns is None and not any(map(is_image_name, cells)):
                heading = [class_key(cell) for cell in cells]
                continue
            columns = columns or _columns(file, heading, cells)
            path, label = (cells[at] if at is not None and at < len(cells) else "" for at in columns)
            if not is_image_name(path):
                raise csv.Error(f"{path[:80]!r} is not the path of an image")
            yield path, label or None
    except csv.Error as error:
        raise InputError(f"{file}, line {reader.line_num}: {error}.") from error


def _columns(file: Path, heading: list[str], cells: list[str]) -> tuple[int, int | None]:
    """Where the path and the label stand, from the heading and the first row of data."""
    path = next(at for at, cell in enumerate(cells) if is_image_name(cell))
    for name in _LABEL_HEADINGS:
        if name in heading:
            return path, heading.index(name)
    others = [at for at, cell in enumerate(cells) if cell and at != path]
    if len(others) > 1:
        raise InputError(f"{file} has several columns that could be the class: head the right one `label`.")
    return path, others[0] if others else path + 1
