"""Read lists of images: `path label` lines, or a table of paths and classes."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from audoformer.data import annotations
from audoformer.data.classes import ClassFinder
from audoformer.data.columns import NUMBER, image_columns, label_column
from audoformer.data.entries import IMAGE_SUFFIX, MAX_IMAGES, is_image_name
from audoformer.data.tables import Line, columns_of, csv_lines
from audoformer.errors import InputError, naming
from audoformer.files import read_text

_MAX_BYTES = 2**30
_LINE = re.compile(rf'"?(.+{IMAGE_SUFFIX})"?(?:[\s,;:]+(.*))?', re.IGNORECASE)
_LINES_HEADING = re.compile(r"\W*(image|img|file|path)[^./\\\d]*", re.IGNORECASE)
_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-"}


class Row(NamedTuple):
    line: int
    path: str
    label: str


def read_list(
    file: Path, classes: Collection[str] = (), asked_for: bool = True
) -> tuple[list[Row], dict[str, str | int]]:
    """The rows as typed, and what their labels mean. A file not `asked_for` must head its labels clearly."""
    with naming(file):
        # A file's name may hold any bytes.
        text, suffix = read_text(file, _MAX_BYTES, errors="surrogateescape"), file.suffix.lower()
        if text.count("\n") > MAX_IMAGES + 1:
            raise InputError(f"it has more than the limit of {MAX_IMAGES:,} lines.")
        first = text.partition("\n")[0].strip()
        tabbed = "\t" in first and not re.search(f"^#|{IMAGE_SUFFIX}", first, re.IGNORECASE)
        if is_table := tabbed or suffix in (".csv", ".tsv", *annotations.JSON):
            lines = annotations.json_lines(text) if suffix in annotations.JSON else csv_lines(text)
            rows = _table_rows(list(lines), ClassFinder(list(classes)), asked_for)
        else:
            rows = list(_line_rows(text))
        for line, path, label in rows if not text.isascii() else ():
            if re.search("[\udc80-\udcff]", label if os.path.lexists(file.parent / path) else path + label):
                raise InputError(f'line {line}: it is not UTF-8 text. Save it so (in Excel, "CSV UTF-8").')
    # A table's numbers are names where the classes are named so, as digits' are.
    names = set(classes or (Path(row.path).parent.name for row in rows)) if is_table else set()
    return rows, _meanings({row.label for row in rows}, names)


def _meanings(labels: set[str], names: set[str]) -> dict[str, str | int]:
    """Each label as a name or an index. One that stands for a gap is left out."""
    stated = {label for label in labels if label.lower() not in _MISSING or label in names}
    # pandas writes 1 as 1.0 in a column with gaps, and NumPy as 1.000e+00.
    numbers = {label: float(label.replace(",", ".")) for label in stated if NUMBER.fullmatch(label)}
    if len(numbers) < len(stated) or not all(map(float.is_integer, numbers.values())) or stated <= names:
        return {label: label for label in (stated if stated <= names else labels) if label}
    are_names = {str(int(number)) for number in numbers.values()} <= names
    return {label: str(int(number)) if are_names else int(number) for label, number in numbers.items()}


def _line_rows(text: str) -> Iterator[Row]:
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        if match := _LINE.fullmatch(line):
            yield Row(number, match[1], (match[2] or "").strip('"'))
        elif line and not line.startswith("#") and not (number == 1 and _LINES_HEADING.fullmatch(line)):
            raise InputError(f"line {number}: expected `image label` or `image`, not {line[:80]!r}.")


def _table_rows(lines: list[Line], finder: ClassFinder, asked_for: bool) -> list[Row]:
    start, images = image_columns(lines)
    body, heading = lines[start:], lines[start - 1][1] if start else []
    columns = columns_of(body, max(len(heading), len(body[0][1])))
    paths = columns[images[0]]
    is_path = is_image_name if is_image_name(paths[0]) else bool
    if odd := [at for at, path in enumerate(paths) if not is_path(path)]:
        count = f" There are {len(odd):,} such rows." * (len(odd) > 1)
        raise InputError(f"line {body[odd[0]][0]}: {paths[odd[0]][:80]!r} is not an image's path.{count}")
    # A title fills one cell; a heading has one above the paths.
    titled = len(heading) > max(images[0], 1) and (heading[images[0]] or any(heading[1:]))
    titles = dict(enumerate(heading)) if titled else {}
    others: dict[str | int, list[str]] = {}
    for at, cells in enumerate(columns):
        if at not in images and (at or titles.get(0) != ""):  # nor pandas' nameless row numbers
            others.setdefault(titles.get(at) or at, cells)
    with naming(f"line {body[0][0]}"):
        labels = label_column(others, finder, asked_for) or [""] * len(body)
    return list(map(Row, (line for line, _ in body), paths, labels))
