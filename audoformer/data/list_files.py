"""Read lists of images: `path label` lines, or a table of paths and class names."""

import csv
import io
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from audoformer.data.entries import IMAGE_SUFFIX, MAX_IMAGES, Entry, class_key, is_image_name
from audoformer.errors import InputError
from audoformer.files import read_text

_MAX_BYTES = 2**30
_LINE = re.compile(rf'"?(.+{IMAGE_SUFFIX})"?(?:[\s,;]+(.*))?', re.IGNORECASE)
_NUMBER = re.compile(r"(-?\d{1,18})(?:\.0+)?")  # pandas writes 1.0 in a column that has gaps
_PATH_HEADING = re.compile(r"\W*(?:image|img|file|path)", re.IGNORECASE)
# As `class_key` spells them, and in the order of preference.
_LABEL_HEADINGS = (
    *("label", "labels", "class", "classname", "category", "target"),
    *("labelid", "classid", "classidx", "classindex", "y"),
)
_ROW_NUMBER_HEADINGS = ("id", "index", "idx", "imageid", "no", "#", "unnamed:0")


class _Row(NamedTuple):
    line: int
    path: str
    label: str


def read_list(file: Path, classes: Collection[str]) -> list[Entry]:
    try:
        text = read_text(file, _MAX_BYTES)
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    if text.count("\n") > MAX_IMAGES + 1:
        raise InputError(f"{file} has more than the limit of {MAX_IMAGES:,} lines.")
    is_table = file.suffix.lower() in (".csv", ".tsv") or _has_tabbed_heading(text)
    rows = list((_table_rows if is_table else _line_rows)(file, text))
    labels: dict[str, str | int] = {row.label: row.label for row in rows if row.label}
    numbers = {label: match[1] for label in labels if (match := _NUMBER.fullmatch(label))}
    if len(numbers) == len(labels):
        # A table's numbers are names where the classes are named so, as digits' are.
        known = set(classes or (Path(row.path).parent.name for row in rows)) if is_table else set()
        if not labels.keys() <= known:
            named = set(numbers.values()) <= known
            labels = {label: number if named else int(number) for label, number in numbers.items()}
    for row in rows if classes else ():
        if isinstance(index := labels.get(row.label), int) and not -1 <= index < len(classes):
            raise InputError(
                f"{file}, line {row.line}: Label {index} is out of range: "
                f"the classes are 0 to {len(classes) - 1}."
            )
    return [Entry(Path(os.path.normpath(file.parent / row.path)), labels.get(row.label)) for row in rows]


def _has_tabbed_heading(text: str) -> bool:
    """As Excel's "Text (Tab delimited)" and "Unicode Text" have."""
    first = text.partition("\n")[0]
    return "\t" in first.strip() and not first.startswith("#") and not re.search(IMAGE_SUFFIX, first, re.I)


def _line_rows(file: Path, text: str) -> Iterator[_Row]:
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        if match := _LINE.fullmatch(line):
            yield _Row(number, match[1].replace("\\", "/"), (match[2] or "").strip('"'))
        elif line and not line.startswith("#") and not (number == 1 and _is_heading(line)):
            raise InputError(f"{file}, line {number}: expected `image label` or `image`, not {line[:80]!r}.")


def _is_heading(line: str) -> bool:
    return bool(_PATH_HEADING.match(line)) and not re.search(r"[./\\\d]", line)


def _table_rows(file: Path, text: str) -> Iterator[_Row]:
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
                heading = cells
                continue
            columns = columns or _columns(heading, cells)
            path, label = (cells[at] if at is not None and at < len(cells) else "" for at in columns)
            if not is_image_name(path):
                raise csv.Error(f"{path[:80]!r} is not the path of an image")
            yield _Row(reader.line_num, path.replace("\\", "/"), label)
    except csv.Error as error:
        raise InputError(f"{file}, line {reader.line_num}: {error}.") from error


def _columns(heading: list[str], cells: list[str]) -> tuple[int, int | None]:
    """Where the path and the label stand, from the heading and the first row of data."""
    path = next(at for at, cell in enumerate(cells) if is_image_name(cell))
    keys = [class_key(cell) for cell in heading]
    for name in _LABEL_HEADINGS:
        if name in keys:
            return path, keys.index(name)
    # A title fills one cell; a heading has one above the paths.
    titles = dict(enumerate(keys)) if len(keys) > max(path, 1) and keys[path] else {}
    numbering = {at for at, key in titles.items() if key in _ROW_NUMBER_HEADINGS or (at, key) == (0, "")}
    others = [at for at, cell in enumerate(cells) if cell and at != path and at not in numbering]
    if len(others) > 1:
        raise csv.Error("several columns could be the class: head the right one `label`")
    if not others:
        return path, None if path + 1 in numbering else path + 1
    if titles.get(others[0]) and _NUMBER.fullmatch(cells[others[0]]):
        raise csv.Error(
            f"the numbers under `{heading[others[0]]}` may or may not be classes: "
            "head the column `label`, or remove it"
        )
    return path, others[0]
