"""A CSV's rows, as spreadsheets and pandas save them."""

import csv
import io
import re
from collections.abc import Iterator

from audoformer.errors import InputError

# As `class_key` spells them.
ROW_NUMBER_HEADINGS = ("id", "index", "idx", "imageid", "no", "#", "unnamed:0")
REMARK = re.compile(r"(note|comment|remark|description)s?")

Line = tuple[int, list[str]]
"""Where a row starts in its file, and its cells."""


def csv_lines(text: str) -> Iterator[Line]:
    """The rows that are not blank. The separator is the one that splits the most of them."""

    def splits(separator: str) -> tuple[int, int, bool]:
        rows = list(csv.reader(text[: 2**16].split("\n"), delimiter=separator, skipinitialspace=True))
        split = sum(len(row) > 1 for row in rows)
        return split, sum(any(row[1:]) for row in rows), (separator == ",") != bool(split)

    lines, start = io.StringIO(text).readlines(), 0
    reader = csv.reader(lines, delimiter=max("\t;,", key=splits), skipinitialspace=True)
    try:
        for row in reader:
            if reader.line_num > start + 1:  # a cell with a line break, or rows that a stray quote swallowed
                next(csv.reader(lines[start : reader.line_num], reader.dialect, strict=True))
            if any(cells := [cell.strip() for cell in row]):
                yield start + 1, cells
            start = reader.line_num
    except csv.Error as error:
        raise InputError(f"line {start + 1}: a quote is opened and not closed.") from error


def columns_of(lines: list[Line], width: int) -> list[list[str]]:
    return [[cells[at] if at < len(cells) else "" for _, cells in lines] for at in range(width)]
