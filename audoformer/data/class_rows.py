"""Read a file of classes into rows of a class and a value: from plain lines, CSV, JSON or YAML."""

import re
from collections.abc import Sequence
from pathlib import Path

from audoformer.data.classes import ClassFinder
from audoformer.data.columns import REMARK_HEADING
from audoformer.data.entries import class_key
from audoformer.data.json_tables import json_table
from audoformer.data.label_maps import ClassRow, NestedValues, apply_class_to_idx, label_map_rows
from audoformer.data.tables import INDEX, Line, Table, csv_lines
from audoformer.errors import InputError, some_of
from audoformer.files import read_text

_MAX_BYTES = 16 * 2**20
_MAX_TITLE_LINES = 10

# Headings are matched as `class_key` spells them: in lower case, and without spaces or underscores.
_CLASS_HEADING = re.compile(r"class(es)?|(class|label)?names?|labels?|categor(y|ies)")
_OLD_NAME_HEADING = re.compile(r"old(name)?|from")
_NEW_NAME_HEADING = re.compile(r"new(name|class|label)?|renamed?(to)?|merged?(into)?|to")
_SHARE_HEADING = re.compile(
    r"counts?|shares?|percent(age)?|proportion|fraction|freq(uency)?|prior|images|n|%"
)
_ID_HEADING = re.compile(r"id|index|idx")
_KNOWN_HEADINGS = (_CLASS_HEADING, _OLD_NAME_HEADING, _NEW_NAME_HEADING, _SHARE_HEADING, _ID_HEADING)
_PANDAS_HEADINGS = ("0", "0,1", "0,1,2")  # of columns that have no names

_AMOUNT = re.compile(r"[\d\s.,%eE+-]*\d[\s%]*")


def read_class_rows(file: Path, classes: Sequence[str] | None, has_shares: bool = False) -> list[ClassRow]:
    """The rows of a file whose values are new names or, with `has_shares`, shares.

    `classes` are the model's. They are None where the file itself defines the classes.
    """
    text = read_text(file, _MAX_BYTES)
    suffix = file.suffix.lower()
    try:
        rows = label_map_rows(text, suffix, has_shares)
    except NestedValues:
        if suffix != ".json":
            raise
        return _rows_of_table(json_table(text), classes, has_shares)  # a table, as pandas writes one

    if not rows:
        is_csv = suffix in (".csv", ".tsv")
        lines = _lines(text, is_csv, ClassFinder(classes or ()))
        table = _table_under_heading(lines, is_csv, classes)
        if table is not None:
            return _rows_of_table(table, classes, has_shares)
        rows = [ClassRow(number, cells[0], cells[1] if len(cells) > 1 else "") for number, cells in lines]
    return rows if has_shares else apply_class_to_idx(rows)


def _lines(text: str, is_csv: bool, finder: ClassFinder) -> list[Line]:
    """The file's lines without its comments, and in a CSV without a title above the heading."""
    lines = csv_lines(text) if is_csv else _plain_lines(text, finder)
    lines = [line for line in lines if not _is_comment(line, finder)]
    if not is_csv:
        return lines
    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        cells = [cell for cell in line.cells if cell]
        if any(map(finder.matches_or_index, cells)):
            break
        has_class_heading = any(_CLASS_HEADING.fullmatch(class_key(cell)) for cell in cells)
        if has_class_heading and len(cells) > 1 and all(map(_is_known_heading, cells)):
            return lines[index:]
    return lines


def _table_under_heading(lines: list[Line], is_csv: bool, classes: Sequence[str] | None) -> Table | None:
    """The lines as a table, or None if the first of them is no heading."""
    if len(lines) < 2:
        return None
    headings = lines[0].cells
    # Without a model's classes to compare with, a first line such as `old: worn` may be a class and its new
    # name, although `old` is a known heading. So in a plain file, every cell has to be a known heading.
    if classes is None and not is_csv and not all(map(_is_known_heading, headings)):
        return None
    table = Table.from_lines(headings, lines[1:])
    return table if _starts_with_heading(lines, _finder_for(table, classes)) else None


def _finder_for(table: Table, classes: Sequence[str] | None) -> ClassFinder:
    """A finder of the model's classes. A file that defines the classes may have one in any cell."""
    if classes is None:
        classes = [cell for cells in table.columns.values() for cell in cells if cell]
    return ClassFinder(classes)


def _plain_lines(text: str, finder: ClassFinder) -> list[Line]:
    """Lines of `class`, `class: value`, `class = value`, or the two with a tab between them."""
    lines = []
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        if line in finder.classes:
            lines.append(Line(number, [line]))
            continue
        line = line.partition(" # ")[0]
        pair = re.fullmatch(r"(.+)[:=\t](.*)", line)  # at the last mark, since a class's name may hold one
        parts = pair.groups() if pair else [line]
        cells = [_unquoted(part.strip()) for part in parts if part.strip()]
        if cells:
            lines.append(Line(number, cells))
    return lines


def _unquoted(text: str) -> str:
    return re.sub(r"""^(["'])(.*)\1$""", r"\2", text)


def _is_comment(line: Line, finder: ClassFinder) -> bool:
    """Whether it starts with `#`, or is Excel's `sep=;`."""
    first = line.cells[0]
    return first.startswith(("#", "sep=")) and first not in finder.classes


def _is_known_heading(cell: str) -> bool:
    return any(heading.fullmatch(class_key(cell)) for heading in _KNOWN_HEADINGS)


def _starts_with_heading(lines: list[Line], finder: ClassFinder) -> bool:
    top = lines[0].cells
    if ",".join(top).lstrip(",") in _PANDAS_HEADINGS:
        starts_a_list_of_indices = top[0] == "0" and any(line.cells[0].isdecimal() for line in lines[1:])
        return not starts_a_list_of_indices
    if len(top) == 1:
        has_heading_word = bool(_CLASS_HEADING.fullmatch(class_key(top[0])))
    else:
        has_heading_word = any(map(_is_known_heading, top))
    first_cell = next((cell for cell in top if cell), "")
    return has_heading_word and not finder.matches_or_index(first_cell)


def _rows_of_table(table: Table, classes: Sequence[str] | None, has_shares: bool) -> list[ClassRow]:
    """The rows of a table with headings, from its column of classes and its column of values."""
    columns = {heading: cells for heading, cells in table.columns.items() if any(cells)}
    pattern = _SHARE_HEADING if has_shares else _NEW_NAME_HEADING
    value_heading = next((heading for heading in columns if pattern.fullmatch(class_key(heading))), None)
    others = {heading: cells for heading, cells in columns.items() if heading != value_heading}
    if not others:
        raise InputError("it has no column of classes.")
    names = others.pop(_class_column(others, _finder_for(table, classes)))

    if value_heading is None:
        value_heading = _value_column_by_content(others, has_shares)
    values = [""] * len(table) if value_heading is None else columns[value_heading]
    return list(map(ClassRow, table.line_numbers, names, values))


def _value_column_by_content(columns: dict[str, list[str]], has_shares: bool) -> str | None:
    """The heading of the one column of numbers, for shares, or of the one column of words, for new names."""
    of_numbers = []
    of_words = []
    for heading, cells in columns.items():
        if _is_id_or_remark(heading):
            continue
        if any(map(_AMOUNT.fullmatch, cells)):
            of_numbers.append(heading)
        else:
            of_words.append(heading)

    candidates = of_numbers if has_shares else of_words
    if len(candidates) > 1:
        wanted = "share" if has_shares else "new name"
        raise InputError(
            f"several columns could hold the {wanted}s: {some_of(candidates)}. "
            f"Rename the one to use to `{wanted}`."
        )
    return candidates[0] if candidates else None


def _class_column(columns: dict[str, list[str]], finder: ClassFinder) -> str:
    """The heading of the column of classes.

    Among the columns in which some cell is a class, it prefers a heading such as `class`, and then names to
    numbers. If there is no such column, it is the first.
    """
    with_classes = [heading for heading, cells in columns.items() if any(map(finder.matches_or_index, cells))]

    def preference(heading: str) -> tuple[bool, bool]:
        key = class_key(heading)
        has_class_heading = bool(_CLASS_HEADING.fullmatch(key) or _OLD_NAME_HEADING.fullmatch(key))
        return has_class_heading, finder.names_most_of(columns[heading])

    return max(with_classes, key=preference, default=next(iter(columns)))


def _is_id_or_remark(heading: str) -> bool:
    key = class_key(heading)
    return key in (INDEX, "classid", "labelid") or bool(REMARK_HEADING.fullmatch(key))
