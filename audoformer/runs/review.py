"""`review.csv`, the list of images for the user to label, and the files that go with it."""

import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from audoformer.data.entries import is_image_name
from audoformer.data.list_files import Listing, Row, read_list
from audoformer.data.tables import csv_lines
from audoformer.errors import InputError, naming
from audoformer.runs.destination import Destination

FIRST_DRAW = 30
"""How many of the changed images a run lists in `review.csv`."""
SUGGESTED = 30
"""How many images a run suggests for teaching the model."""
CHOICES = 6
"""How many likely classes the page offers, where there are too many to offer them all."""

PICTURES = "review"
"""The subfolder for pictures of a `Dataset`'s items, which have no files of their own."""
PROGRESS = ".review-progress"
"""The file in which the page keeps its step, its skips and its history for undo."""
IMAGE_LIST = "review-data.csv"
"""The run's images with the labels that scored it, as the `--data` of the page's final command."""

_PATH = "path"
_LABEL = "label"


def listed_path(name: str, images_digest: str) -> str:
    """An image's path in `review.csv`, from its name in `predictions.csv`.

    They are the same, except that a dataset's item is named by its position and listed by its picture.
    """
    return f"{PICTURES}/{images_digest[:8]}/item-{name}.png" if name.isdecimal() else name


def blank_file(paths: Sequence[str]) -> bytes:
    """A `review.csv` that lists these images without labels."""
    return csv_file([(_PATH, _LABEL), *((path, "") for path in paths)])


def csv_file(rows: Iterable[Sequence[str]]) -> bytes:
    """A CSV that a spreadsheet opens as it is."""
    return _encode(_csv_text(rows, ","), "utf-8")


def obsolete_files(destination: Destination) -> list[str]:
    """The files of an earlier run's review that go when that run is overwritten.

    The pictures that a filled `review.csv` lists stay, since its labels are useless without them.
    """
    pictures = destination.written_in(PICTURES)
    for file in destination.folder.glob("review*.csv") if pictures else ():
        try:
            rows = Sheet(file, file.read_bytes()).listing.rows
        except (InputError, OSError):  # it might list any of them
            return [PROGRESS, IMAGE_LIST]
        if any(row.label for row in rows):
            listed = [row.path.replace("\\", "/") for row in rows]
            pictures = [name for name in pictures if not any(path.endswith(name) for path in listed)]
    return [PROGRESS, IMAGE_LIST, *pictures]


class Sheet:
    """`review.csv` as the user has saved it. An edit keeps its encoding, separator and other cells."""

    def __init__(self, file: Path, content: bytes) -> None:
        self._file = file
        self._encoding = json.detect_encoding(content)
        with naming(file):
            try:
                text = content.decode(self._encoding, errors="surrogateescape")
            except UnicodeDecodeError as error:
                raise InputError(f"it is cut short or damaged ({error.reason}).") from error
            self._lines = io.StringIO(text, newline="").readlines()
            self._cells_by_line = dict(csv_lines(io.StringIO(text, newline=None).read()))
        table = list(self._cells_by_line.values())
        lists_images = len(table) > 1 or any(is_image_name(cell) for cells in table for cell in cells)
        self.listing = read_list(file, content=content) if lists_images else Listing([], None)

    def edited(
        self, labels: dict[Row, str], added: Sequence[tuple[str, str]], title: str | None = None
    ) -> bytes:
        """The file's content after an edit.

        Args:
            labels: a new label for some of the rows.
            added: a path and a label for each new row.
            title: a new heading for the column of labels.
        """
        if not self.listing.rows:
            return _encode(_csv_text([(_PATH, title or _LABEL), *added], ","), self._encoding)
        first_row = self.listing.rows[0]
        separator = self._separator(first_row)
        heading_line = max((line for line in self._cells_by_line if line < first_row.line), default=None)
        path_column = self._cells_by_line[first_row.line].index(first_row.path)
        label_column = self._label_column(heading_line)

        changes = {row.line: label for row, label in labels.items()}
        if title and heading_line is not None:
            changes[heading_line] = title
        lines = list(self._lines)
        # From the end, since a row with a quoted line break spans several lines and becomes one entry.
        for line in sorted(changes, reverse=True):
            reader = csv.reader(lines[line - 1 :], delimiter=separator, skipinitialspace=True)
            cells = next(reader)
            cells += [""] * (label_column + 1 - len(cells))
            cells[label_column] = changes[line]
            lines[line - 1 : line - 1 + reader.line_num] = [_csv_text([cells], separator)]

        width = max(len(cells) for cells in self._cells_by_line.values())
        new_rows = []
        for path, label in added:
            cells = [""] * width
            cells[path_column] = path
            cells[label_column] = label
            new_rows.append(cells)
        text = "".join(lines).rstrip("\r\n") + "\r\n" + _csv_text(new_rows, separator)
        return _encode(text, self._encoding)

    def _separator(self, row: Row) -> str:
        """The separator that makes this row's path a cell. Of several, one that the file contains."""

        def fit(separator: str) -> tuple[bool, bool]:
            reader = csv.reader(self._lines[row.line - 1 :], delimiter=separator, skipinitialspace=True)
            cells = [cell.strip() for cell in next(reader)]
            return row.path in cells, any(separator in line for line in self._lines)

        return max(",;\t", key=fit)

    def _label_column(self, heading_line: int | None) -> int:
        title = self.listing.heading or ""
        untitled = re.fullmatch(r"column (\d+)", title)  # as the reader of lists calls such a column
        if untitled:
            return int(untitled[1]) - 1
        if not title or heading_line is None:
            raise InputError(f"{self._file} has no column of labels. Give it one, headed `{_LABEL}`.")
        return self._cells_by_line[heading_line].index(title)


def _csv_text(rows: Iterable[Sequence[str]], separator: str) -> str:
    text = io.StringIO(newline="")
    csv.writer(text, delimiter=separator).writerows(rows)
    return text.getvalue()


def _encode(text: str, encoding: str) -> bytes:
    # Without a byte order mark, Excel would garble every letter that is not ASCII.
    if encoding == "utf-8" and not text.isascii():
        encoding = "utf-8-sig"
    return text.encode(encoding, errors="surrogateescape")
