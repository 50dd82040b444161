"""The files of --classes and --class-shares: a class on each line, and perhaps a value for it."""

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from audoformer.data.classes import ClassFinder
from audoformer.data.entries import ROW_NUMBER_HEADINGS, class_key
from audoformer.errors import InputError, some_of
from audoformer.files import read_text

_MAX_BYTES = 16 * 2**20
_ROUGHLY_ALL = 0.85
_HEADINGS = {"class", "classes", "classname", "label", "name", "old", "oldname", "from"}

_Line = tuple[int, list[str]]


class _Row(NamedTuple):
    line: int
    name: str
    value: str


def read_class_names(file: str, classes: Sequence[str]) -> dict[str, str]:
    """The classes to keep, each with its new name."""
    names: dict[str, str] = {}
    spellings: dict[str, str] = {}
    with _naming("--classes", file):
        for at, row in _rows_by_class(file, classes, may_name=True):
            name = row.value or (classes[at] if row.name.isdecimal() else row.name)
            names[classes[at]] = spellings.setdefault(class_key(name), name)
        if len(spellings) < 2:
            raise InputError("it must leave at least two classes.")
    return names


def read_shares(setting: str, classes: Sequence[str]) -> Tensor:
    """Each class's share. A file may give counts or percentages; a class that it leaves out has none."""
    if setting in ("auto", "equal"):
        return torch.full((len(classes),), 1 / len(classes))
    shares = torch.zeros(len(classes), dtype=torch.float64)
    with _naming("--class-shares", setting):
        if not Path(setting).expanduser().exists():
            raise InputError("it is not `auto`, `equal` or a file.")
        rows = list(_rows_by_class(setting, classes))
        for at, row in rows:
            shares[at] = _number(row)
        if len({row.value.endswith("%") for at, row in rows if shares[at]}) > 1:
            raise InputError("it mixes percentages with plain numbers.")
        if not shares.any():
            raise InputError("it gives no class a share.")
        whole = 100 if any(row.value.endswith("%") for _, row in rows) else 1
        if len(rows) < len(classes) and (total := shares.sum() / whole) < _ROUGHLY_ALL:
            raise InputError(
                f"its shares add up to {total:.0%}, and the classes that it leaves out would get none. "
                "List every class that occurs."
            )
    return (shares / shares.sum()).float()


def _number(row: _Row) -> float:
    text = re.sub(r"[\s%]", "", row.value)
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise InputError(
            f"line {row.line}: {row.value} could be thousands or a decimal. Leave out the comma."
        )
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        number = math.nan
    if not 0 <= number < 1e15:
        raise InputError(
            f"line {row.line}: expected `class: share` with a share of 0 or more, not {row.value[:80]!r}."
        )
    return number


@contextmanager
def _naming(flag: str, file: str) -> Iterator[None]:
    try:
        yield
    except (InputError, csv.Error) as error:
        raise InputError(f"{flag} {file}: {error}") from error


def _rows_by_class(file: str, classes: Sequence[str], may_name: bool = False) -> Iterator[tuple[int, _Row]]:
    finder = ClassFinder(classes)
    seen: dict[int, int] = {}
    rows = _below_heading(list(_rows(Path(file).expanduser(), set(classes), finder)), finder)
    nameless = list(classes) == [str(at) for at in range(len(rows))]
    if may_name and nameless and not any(row.value or row.name.isdecimal() for row in rows):
        rows = [_Row(row.line, str(at), row.name) for at, row in enumerate(rows)]
    for row in rows:
        matches = finder.matches(row.name)
        if not matches and re.fullmatch(r"\d{1,9}", row.name) and int(row.name) < len(classes):
            matches = [int(row.name)]
        if not matches:
            close = [name for name in classes if class_key(row.name) in class_key(name)]
            hint = f" Did you mean {some_of([repr(name) for name in close], 3)}?" if close else ""
            raise InputError(f"line {row.line}: the model has no class {row.name[:80]!r}.{hint}")
        if len(matches) > 1:
            choices = some_of([f"{at} for {classes[at]!r}" for at in matches])
            raise InputError(f"line {row.line}: {row.name!r} fits several classes. Write {choices}.")
        if seen.setdefault(matches[0], row.line) != row.line:
            raise InputError(f"line {row.line}: {row.name!r} is on line {seen[matches[0]]} already.")
        yield matches[0], row


def _below_heading(rows: list[_Row], finder: ClassFinder) -> list[_Row]:
    """A heading may stand under a title, and says which column has the class."""
    for position, row in enumerate(rows):
        if row.name.isdecimal() or finder.matches(row.name):
            break
        if class_key(row.name) in _HEADINGS:
            return rows[position + 1 :]
        if class_key(row.value) in _HEADINGS:
            return [
                _Row(line, right, left) if right else _Row(line, left, "")
                for line, left, right in rows[position + 1 :]
            ]
    return rows


def _rows(file: Path, classes: set[str], finder: ClassFinder) -> Iterator[_Row]:
    text = read_text(file, _MAX_BYTES)
    if file.suffix.lower() in (".csv", ".tsv"):
        table = _without_row_numbers(list(_table_lines(text)), finder)
        lines = [(number, [cell for cell in cells if cell]) for number, cells in table]
    else:
        lines = [(number, _split(line.strip(), classes)) for number, line in enumerate(text.split("\n"), 1)]
    for number, cells in lines:
        if not cells or (cells[0].startswith(("#", "sep=")) and cells[0] not in classes):
            continue
        if len(cells) > 2:
            raise InputError(
                f"line {number}: expected a class and at most one value, not {len(cells)} cells."
            )
        yield _Row(number, cells[0], "".join(cells[1:]))


def _table_lines(text: str) -> Iterator[_Line]:
    separator = next((mark for mark in "\t;" if mark in text), ",")
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    for number, row in enumerate(reader, 1):
        cells = [cell.strip() for cell in row]
        if any("\n" in cell for cell in cells):
            raise InputError(f"line {number}: a quote is opened and not closed.")
        if any(cells):
            yield number, cells


def _without_row_numbers(lines: list[_Line], finder: ClassFinder) -> list[_Line]:
    """pandas numbers a table's rows in a first column. Beside new names, the numbers are the classes."""
    if len(lines) < 2 or len(heading := lines[0][1]) < 2 or finder.matches(heading[0]):
        return lines
    body = lines[1:]
    if class_key(heading[0]) not in ("", *ROW_NUMBER_HEADINGS) or not any(cells[0] for _, cells in body):
        return lines
    rest = [(number, cells[1:]) for number, cells in lines]
    if len(heading) > 2:
        return rest
    numbered = all(cells[0].isdecimal() for _, cells in body)
    of_classes = any(finder.matches(cell) for _, cells in body for cell in cells if not cell.isdecimal())
    return rest[1:] if numbered and of_classes else body


def _split(line: str, classes: set[str]) -> list[str]:
    if line in classes:
        return [line]
    line = line.partition(" # ")[0]
    # At the last mark, since a class's name may hold one.
    match = re.fullmatch(r"(.+)[:=\t](.*)", line)
    cells = [cell.strip() for cell in (match.groups() if match else [line])]
    return [re.sub(r"""^(["'])(.*)\1$""", r"\2", cell) for cell in cells if cell]
