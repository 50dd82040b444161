"""A table of text cells. CSV, JSON, Parquet and WebDataset's label files are all read into one."""

import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

from audoformer.errors import InputError

INDEX = ""
"""The heading of pandas' index: a first column that has no heading, in a table whose others do."""
NOT_READ = "{} is not read. Export a folder for each class, or a CSV of paths and classes."

_SEPARATORS = "\t;,"
_SAMPLE_CHARACTERS = 2**16


class Line(NamedTuple):
    """One row of a file."""

    number: int
    """The line on which it starts, from 1. In JSON and Parquet it is the record's number."""
    cells: list[str]


@dataclass(frozen=True)
class Table:
    columns: dict[str, list[str]]
    """The cells under each heading. A missing value is an empty cell."""
    line_numbers: Sequence[int]
    """Where each row is in its file, for messages."""
    class_name_columns: frozenset[str] = frozenset()
    """The headings under which the file states that there are class names, as a `ClassLabel` does."""

    def __len__(self) -> int:
        return len(self.line_numbers)

    @classmethod
    def from_lines(cls, headings: Sequence[str], lines: Sequence[Line]) -> "Table":
        """A column without a heading is called `column 2`, and a second `label` in third place `label.3`."""
        columns: dict[str, list[str]] = {}
        transposed = zip_longest(headings, *(line.cells for line in lines), fillvalue="")
        for position, (heading, *cells) in enumerate(transposed, start=1):
            is_index = position == 1 and len(headings) > 0
            if not heading:
                heading = INDEX if is_index else f"column {position}"
            elif heading in columns:
                heading = f"{heading}.{position}"
            columns[heading] = cells
        return cls(columns, [line.number for line in lines])

    @classmethod
    def from_records(cls, records: Sequence[Mapping[str, Any]]) -> "Table":
        """A column for every key that any record has."""
        headings = dict.fromkeys(key for record in records for key in record)
        columns = {heading: [as_cell(record.get(heading)) for record in records] for heading in headings}
        return cls(columns, range(1, len(records) + 1))

    @classmethod
    def concatenated(cls, tables: Sequence["Table"]) -> "Table":
        """The rows of all the tables, with empty cells where one lacks another's column."""
        columns: dict[str, list[str]] = {heading: [] for table in tables for heading in table.columns}
        for table in tables:
            for heading, cells in columns.items():
                cells += table.columns.get(heading, [""] * len(table))
        line_numbers = [number for table in tables for number in table.line_numbers]
        return cls(columns, line_numbers, frozenset().union(*(table.class_name_columns for table in tables)))

    def take(self, rows: Sequence[int]) -> "Table":
        """Only these rows, in this order."""
        columns = {heading: [cells[row] for row in rows] for heading, cells in self.columns.items()}
        return Table(columns, [self.line_numbers[row] for row in rows], self.class_name_columns)

    def without(self, headings: Iterable[str]) -> "Table":
        dropped = set(headings)
        columns = {heading: cells for heading, cells in self.columns.items() if heading not in dropped}
        return Table(columns, self.line_numbers, self.class_name_columns - dropped)


def as_cell(value: Any) -> str:
    """A JSON or Parquet value as the text that a CSV would hold."""
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    if type(value) is int:  # the common case, which `json.dumps` is slow for
        return str(value)
    return json.dumps(value, ensure_ascii=False, default=str)


def csv_lines(text: str) -> list[Line]:
    """The rows of a CSV that are not blank, without the spaces around their cells."""
    reader = csv.reader(io.StringIO(text), delimiter=_separator(text), skipinitialspace=True, strict=True)
    lines = []
    number = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                lines.append(Line(number, cells))
            number = reader.line_num + 1  # a quoted cell may span lines
    except csv.Error as error:
        raise InputError(
            f"line {number}: a quote is opened and not closed at the end of its cell."
        ) from error
    return lines


def _separator(text: str) -> str:
    """The separator that the most lines have."""
    sample = [line.strip() for line in text[:_SAMPLE_CHARACTERS].split("\n")]
    return max(_SEPARATORS, key=lambda separator: sum(separator in line for line in sample))
