"""Read lists of images: `path label` lines, or a table of paths and class names."""

import csv
import io
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from audoformer.data.entries import (
    IMAGE_SUFFIX,
    MAX_IMAGES,
    ROW_NUMBER_HEADINGS,
    Entry,
    class_key,
    is_image_name,
)
from audoformer.errors import InputError
from audoformer.files import read_text

_MAX_BYTES = 2**30
_LINE = re.compile(rf'"?(.+{IMAGE_SUFFIX})"?(?:[\s,;]+(.*))?', re.IGNORECASE)
_NUMBER = re.compile(r"-?\d{1,15}([.,]\d+)?(e\+0\d)?")
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-"}
_SWALLOWED_ROW = re.compile(rf'\n.*{IMAGE_SUFFIX}"? *([,;\t]|$)', re.IGNORECASE | re.MULTILINE)
_PATH_HEADING = re.compile(r"\W*(?:image|img|file|path)", re.IGNORECASE)
# As `class_key` spells them, and in the order of preference.
_LABEL_HEADINGS = (
    *("label", "labels", "class", "classname", "category", "target"),
    *("labelid", "classid", "classidx", "classindex", "y"),
)


class Row(NamedTuple):
    line: int
    path: str
    label: str


def read_rows(file: Path) -> list[Row]:
    """With the labels as they were typed."""
    return _read(file)[0]


def _read(file: Path) -> tuple[list[Row], bool]:
    try:
        text = read_text(file, _MAX_BYTES)
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    if text.count("\n") > MAX_IMAGES + 1:
        raise InputError(f"{file} has more than the limit of {MAX_IMAGES:,} lines.")
    is_table = file.suffix.lower() in (".csv", ".tsv") or _has_tabbed_heading(text)
    return list((_table_rows if is_table else _line_rows)(file, text)), is_table


def read_list(file: Path, classes: Collection[str]) -> list[Entry]:
    rows, is_table = _read(file)
    # A table's numbers are names where the classes are named so, as digits' are.
    names = set(classes or (Path(row.path).parent.name for row in rows)) if is_table else set()
    labels = _meanings({row.label for row in rows}, names)
    return [
        Entry(Path(os.path.normpath(file.parent / row.path)), labels.get(row.label), (file, row.line))
        for row in rows
    ]


def _meanings(labels: set[str], names: set[str]) -> Mapping[str, str | int]:
    """Each label as a name or an index. One that stands for a gap is left out."""
    stated = {label for label in labels if label.lower() not in _MISSING or label in names}
    numbers = {label: number for label in stated if (number := _whole_number(label)) is not None}
    if len(numbers) < len(stated):
        return {label: label for label in labels if label}
    if stated <= names:
        return {label: label for label in stated}
    spelt = {label: str(number) for label, number in numbers.items()}
    return spelt if set(spelt.values()) <= names else numbers


def _whole_number(label: str) -> int | None:
    """Also as pandas writes 1 in a column with gaps, 1.0, and as NumPy does, 1.000e+00."""
    if _NUMBER.fullmatch(label) and (number := float(label.replace(",", "."))).is_integer():
        return int(number)
    return None


def _has_tabbed_heading(text: str) -> bool:
    """As Excel's "Text (Tab delimited)" and "Unicode Text" have."""
    first = text.partition("\n")[0]
    return "\t" in first.strip() and not first.startswith("#") and not re.search(IMAGE_SUFFIX, first, re.I)


def _line_rows(file: Path, text: str) -> Iterator[Row]:
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        if match := _LINE.fullmatch(line):
            yield Row(number, match[1].replace("\\", "/"), (match[2] or "").strip('"'))
        elif line and not line.startswith("#") and not (number == 1 and _is_heading(line)):
            raise InputError(f"{file}, line {number}: expected `image label` or `image`, not {line[:80]!r}.")


def _is_heading(line: str) -> bool:
    return bool(_PATH_HEADING.match(line)) and not re.search(r"[./\\\d]", line)


def _table_rows(file: Path, text: str) -> Iterator[Row]:
    # The separator is the one that splits the first image's path from its neighbours.
    after = re.search(rf'{IMAGE_SUFFIX}"? *([,;\t]|$)', text, re.IGNORECASE | re.MULTILINE)
    if after is None:
        raise InputError(f"{file} has no column of image paths.")
    separator = after[1] or max(",;\t", key=text[: after.end()].count)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    heading: list[str] = []
    columns, last_line = None, 0
    try:
        for row in reader:
            line, last_line = last_line + 1, reader.line_num
            if last_line > line and any(_SWALLOWED_ROW.search(cell) for cell in row):
                raise InputError(f"{file}, line {line}: a quote is opened and not closed.")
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
            yield Row(line, path.replace("\\", "/"), label)
    except csv.Error as error:
        if "field limit" in str(error):  # where an open quote runs on through a long file
            raise InputError(f"{file}, line {last_line + 1}: a quote is opened and not closed.") from error
        raise InputError(f"{file}, line {reader.line_num}: {error}.") from error


def _columns(heading: list[str], cells: list[str]) -> tuple[int, int | None]:
    """Where the path and the label stand, from the heading and the first row of data."""
    images = [at for at, cell in enumerate(cells) if is_image_name(cell)]
    path = next((at for at in images if re.search(r"[/\\]", cells[at])), images[0])  # not a bare file name
    keys = [class_key(cell) for cell in heading]
    for name in _LABEL_HEADINGS:
        if name in keys:
            return path, keys.index(name)
    # A title fills one cell; a heading has one above the paths.
    titles = dict(enumerate(keys)) if len(keys) > max(path, 1) and keys[path] else {}
    numbering = {at for at, key in titles.items() if key in ROW_NUMBER_HEADINGS or (at, key) == (0, "")}
    others = [at for at, cell in enumerate(cells) if cell and at not in {*images, *numbering}]
    if len(others) > 1:
        raise csv.Error("several columns could be the class: head the right one `label`")
    if not others:
        return path, None if path + 1 in {*images, *numbering} else path + 1
    if titles.get(others[0]) and _NUMBER.fullmatch(cells[others[0]]):
        raise csv.Error(
            f"the numbers under `{heading[others[0]]}` may or may not be classes: "
            "head the column `label`, or remove it"
        )
    return path, others[0]
