"""Read a list of images: `path label` lines, or a table of paths and labels in CSV, JSON or Parquet."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from audoformer.data.archives import is_there
from audoformer.data.archives.parquet import parquet_table
from audoformer.data.classes import ClassFinder
from audoformer.data.columns import ID_HEADING, image_column, read_labels
from audoformer.data.entries import IMAGE_SUFFIX, MAX_IMAGES, class_key, is_image_name
from audoformer.data.json_tables import json_table
from audoformer.data.tables import NOT_READ, Line, Table, csv_lines
from audoformer.errors import InputError, naming
from audoformer.files import NOT_UTF_8, read_text

_MAX_BYTES = 2**30
_MAX_TITLE_LINES = 10
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_CSV_SUFFIXES = (".csv", ".tsv")
_SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods")

_NAMES_AN_IMAGE = re.compile(IMAGE_SUFFIX, re.IGNORECASE)
_PATH_AND_LABEL = re.compile(rf'"?(.+{IMAGE_SUFFIX})"?(?:[\s,;:]+(.*))?', re.IGNORECASE)
_PATH_AND_LABEL_HEADING = re.compile(r"\W*(image|img|file|path)[^./\\\d]*", re.IGNORECASE)
# A class's name may end in a number or two, as a car's does. Four numbers are a bounding box.
_SEVERAL_NUMBERS = re.compile(r"([ ,;]+-?[\d.]+){4}$|^-?[\d.]+( +-?[\d.]+)+$")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


class Row(NamedTuple):
    """An image's path and label, as they were typed."""

    line: int
    path: str
    label: str


class Listing(NamedTuple):
    """The rows of a list, and what its file says about their labels."""

    rows: list[Row]
    heading: str | None
    """The heading of the labels' column. None for `path label` lines, which have no columns."""
    has_class_names: bool = False
    """Whether the file states that its labels are names, even those that look like numbers."""


def read_list(
    file: Path,
    classes: Collection[str] = (),
    label_column: str | None = None,
    asked_for: bool = True,
    content: bytes | None = None,
) -> Listing:
    """Read the list in `file`, or in `content` if that is given.

    `classes` are the model's. `asked_for` is False for a table that merely came with the images.
    """
    with naming(file):
        table, has_columns = _read_table(file if content is None else content, file.suffix.lower())
        if len(table) == 0:
            return Listing([], "" if has_columns else None)
        if len(table) > MAX_IMAGES:
            raise InputError(f"it has more than the limit of {MAX_IMAGES:,} rows.")

        path_heading = image_column(table)
        paths = table.columns[path_heading]
        _require_paths(paths, table)
        label_column = _heading_at(label_column, table)
        labels = read_labels(
            table.without([path_heading]), ClassFinder(list(classes)), label_column, asked_for
        )
        rows = list(map(Row, table.line_numbers, paths, labels.cells))
        _require_utf_8(rows, file.parent)
    return Listing(rows, labels.heading if has_columns else None, labels.heading in table.class_name_columns)


def _read_table(source: Path | bytes, suffix: str) -> tuple[Table, bool]:
    """The file as a table, and whether it was written with columns and not as `path label` lines."""
    if suffix == ".xml":
        raise InputError(NOT_READ.format("XML, such as CVAT's,"))
    if suffix in _SPREADSHEET_SUFFIXES:
        raise InputError(NOT_READ.format("A spreadsheet"))
    if suffix == ".parquet":
        return parquet_table(source), True

    text = read_text(source, _MAX_BYTES, errors="surrogateescape")  # a file's name may hold any bytes
    first_line = text.partition("\n")[0]
    may_have_heading = not _NAMES_AN_IMAGE.search(first_line)
    # Counting lines is quick, and parsing millions of them is not.
    if text.rstrip().count("\n") + 1 > MAX_IMAGES + int(may_have_heading):
        raise InputError(f"it has more than the limit of {MAX_IMAGES:,} lines.")

    if suffix in _JSON_SUFFIXES:
        return json_table(text), True
    has_tabbed_heading = may_have_heading and "\t" in first_line.lstrip() and not first_line.startswith("#")
    if suffix in _CSV_SUFFIXES or has_tabbed_heading:
        return _below_heading(csv_lines(text)), True
    return Table.from_lines([], _path_and_label_lines(text)), False


def _below_heading(lines: list[Line]) -> Table:
    """The table in a CSV, which may have a title above it, and may have no heading."""
    start = _first_row(lines)
    headings = lines[start - 1].cells if start > 0 else []
    has_one_column = len(headings) == 1 and len(lines[-1].cells) == 1
    if not any(headings[1:]) and not has_one_column:  # a title has one cell
        headings = []
    return Table.from_lines(headings, lines[start:])


def _first_row(lines: list[Line]) -> int:
    """The index of the first line that names an image, or else of the line below a heading such as `id`."""
    for index, line in enumerate(lines):
        if any(map(is_image_name, line.cells)):
            return index
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        if any(ID_HEADING.fullmatch(class_key(cell)) for cell in line.cells):
            return index + 1
    return 0


def _path_and_label_lines(text: str) -> list[Line]:
    """Both a path and a label may hold spaces, so a line is split after the image's suffix."""
    lines = []
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        match = _PATH_AND_LABEL.fullmatch(line)
        if match is None:
            is_heading = number == 1 and _PATH_AND_LABEL_HEADING.fullmatch(line)
            if line and not line.startswith("#") and not is_heading:
                raise InputError(f"line {number}: expected `image label` or `image`, not {line[:80]!r}.")
            continue
        path, rest = match.groups("")
        if _SEVERAL_NUMBERS.search(rest):
            raise InputError(f"line {number}: {rest[:80]!r} is several fields. Separate them by tabs.")
        fields = [field.strip('" ') for field in rest.split("\t") if field]
        lines.append(Line(number, [path, *fields]))
    return lines


def _heading_at(label_column: str | None, table: Table) -> str | None:
    """--label-column may give a column's number from 1 in place of its heading."""
    if label_column in table.columns:
        return label_column
    by_number = {str(number): heading for number, heading in enumerate(table.columns, start=1)}
    return by_number.get(label_column or "", label_column)


def _require_paths(paths: list[str], table: Table) -> None:
    """Every row must name an image. If the first has an image's suffix, all must."""
    if is_image_name(paths[0]):
        bad_rows = [row for row, path in enumerate(paths) if not is_image_name(path)]
    else:
        bad_rows = [row for row, path in enumerate(paths) if not path]
    if bad_rows:
        first = bad_rows[0]
        count = f" There are {len(bad_rows):,} such rows." if len(bad_rows) > 1 else ""
        raise InputError(
            f"line {table.line_numbers[first]}: {paths[first][:80]!r} is not an image's path.{count}"
        )


def _require_utf_8(rows: list[Row], folder: Path) -> None:
    """Bytes that are not UTF-8 are allowed only in the path of a file that really has such a name."""
    for row in rows:
        is_bad_path = _UNDECODED_BYTE.search(row.path) and not is_there(folder / row.path)
        if is_bad_path or _UNDECODED_BYTE.search(row.label):
            raise InputError(f"line {row.line}: {NOT_UTF_8}")
