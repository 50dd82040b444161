"""Reads and writes the page's answers in `review.csv`, in the spelling that the file already uses."""

import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

from audoformer.data.classes import NO_CLASS
from audoformer.data.entries import class_key
from audoformer.data.typed_labels import readings, whole_number
from audoformer.errors import InputError
from audoformer.reports.checking import drawn_count, numbered_classes
from audoformer.reports.stored_run import StoredRun
from audoformer.runs import review
from audoformer.runs.destination import Destination
from audoformer.runs.folder import run_destination
from audoformer.runs.names import REVIEW
from audoformer.runs.predictions import as_text


class Answer(NamedTuple):
    image: int
    label: int
    """A class, or -1 for none of them."""


class ReviewFile:
    """A run's `review.csv`. Every call reads it anew, since a spreadsheet may save it at any time."""

    def __init__(self, run: StoredRun) -> None:
        self._run = run
        self.path = run.folder / REVIEW

    def create_if_missing(self) -> None:
        """Write a blank file that lists the images drawn so far."""
        run = self._run
        if not os.path.lexists(self.path):
            paths = [run.listed_path(image) for image in run.review_order[: drawn_count(run)]]
            run_destination(run.folder).write({REVIEW: review.blank_file(paths)})

    def labels(self) -> dict[int | None, str]:
        """The cell of each image that has a label."""
        return self._labels_in(self._run.sheet())

    def images_with_text(self) -> set[int | None]:
        """The images whose cell is not empty. It may hold only a `?`."""
        return {self._run.image_at(row.path) for row in self._run.sheet().listing.rows if row.label}

    def held(self, answers: Sequence[Answer]) -> list[Answer]:
        """Those of the answers that the file holds."""
        if not answers:
            return []
        sheet = self._run.sheet()
        labels = self._labels_in(sheet)
        by_index = self._counts_from_zero(sheet)
        return [one for one in answers if labels.get(one.image) == self._cell(one.label, by_index)]

    def write(self, answers: Sequence[Answer]) -> None:
        """Put each answer in its image's row, or in a new row."""
        run = self._run

        def add_answers(content: bytes) -> bytes:
            sheet = review.Sheet(self.path, content)
            by_index = self._counts_from_zero(sheet)
            cells = {image: self._cell(label, by_index) for image, label in answers}
            first_rows = {run.image_at(row.path): row for row in reversed(sheet.listing.rows)}
            changed = {first_rows[image]: cell for image, cell in cells.items() if image in first_rows}
            added = [
                (run.listed_path(image), cell) for image, cell in cells.items() if image not in first_rows
            ]
            title = None
            if self._would_be_ambiguous(sheet, list(cells.values())):
                title = "class_index" if by_index else "class_name"
            content = sheet.edited(changed, added, title)
            if self._labels_in(review.Sheet(self.path, content)) != self._labels_in(sheet) | cells:
                raise InputError(
                    f"{self.path} would be misread with this label. Head its columns `path` and `label`."
                )
            return content

        self._amend(add_answers)

    def erase(self, answer: Answer) -> None:
        """Empty the cells that hold this answer. Another label of the same image stays."""

        def remove_answer(content: bytes) -> bytes:
            sheet = review.Sheet(self.path, content)
            cell = self._cell(answer.label, self._counts_from_zero(sheet))
            rows = [row for row in sheet.listing.rows if self._run.image_at(row.path) == answer.image]
            return sheet.edited({row: "" for row in rows if row.label == cell}, [])

        self._amend(remove_answer)

    def _labels_in(self, sheet: review.Sheet) -> dict[int | None, str]:
        rows = sheet.listing.rows
        return {self._run.image_at(row.path): row.label for row in rows if not self._run.is_blank(row.label)}

    def _counts_from_zero(self, sheet: review.Sheet) -> bool:
        """Whether the file gives classes by their index, and not by their name."""
        if class_key(sheet.listing.heading or "") in ("classindex", "classidx"):
            return True
        numbered = numbered_classes(self._run, sheet.listing)
        return any(whole_number(self._run.classes[index]) != number for number, index in numbered.items())

    def _cell(self, label: int, by_index: bool) -> str:
        if label < 0:  # a class may itself be called "none"
            words = ("none", "none of these", *NO_CLASS)
            return next((word for word in words if not self._run.finder.matches(word)), "")
        return str(label) if by_index else as_text(self._run.classes[label]).strip()

    def _would_be_ambiguous(self, sheet: review.Sheet, new_cells: list[str]) -> bool:
        """Whether, with these cells, the file's numbers could be read both as names and as indices."""
        numbers = set(numbered_classes(self._run, sheet.listing))
        numbers |= {int(cell) for cell in new_cells if cell.isdecimal()}
        return len(readings(numbers, sheet.listing.heading or "", self._run.classes)) > 1

    def _amend(self, change: Callable[[bytes], bytes]) -> None:
        # Not the run's own kind of command, or overwriting the run would delete the labels as its own output.
        destination = Destination(self._run.folder, "review")
        with destination.locked():
            destination.amend(REVIEW, change)
