"""One sitting of `review`: which image comes next, and how its label gets into `review.csv`."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from audoformer.data.classes import NO_CLASS
from audoformer.data.entries import class_key
from audoformer.data.typed_labels import readings, whole_number
from audoformer.errors import InputError
from audoformer.reporting import Reporter
from audoformer.reports.checking import check_run, draw_more, drawn_count, numbered_classes, true_classes
from audoformer.reports.next_run import NextRun, next_run
from audoformer.reports.stored_run import StoredRun
from audoformer.runs import review
from audoformer.runs.destination import LOCK, Destination
from audoformer.runs.folder import read_summary, run_destination
from audoformer.runs.names import REVIEW
from audoformer.runs.predictions import as_text

STEPS = ("check", "teach", "adapt")
_NUMBER_KEYS = 9


class Answer(NamedTuple):
    image: int
    label: int
    """A class, or -1 for none of them."""


class Labelling:
    """The file is the only record, and is read anew for every step. One thread at a time may call."""

    def __init__(self, run: StoredRun, reporter: Reporter) -> None:
        self.run, self._reporter, self._file = run, reporter, run.folder / REVIEW
        self._given: list[Answer] = []
        """Of this sitting, in case a spreadsheet saves an older copy over them."""
        self._undone: list[Answer] = []
        self._likely = dict(
            zip(*(run.stored[f"likely_{key}"].tolist() for key in ("rows", "classes")), strict=True)
        )
        self._last_look = self._last_restored = self._stamp()
        run_destination(run.folder).require([LOCK])
        if not self._file.exists():
            draw_more(run, review.FIRST_DRAW)
        check_run(run, reporter)

    def state(self, step: str, skipped: Collection[int], again: int | None = None) -> dict[str, Any]:
        """What the page shows: the next image of this step or a later one, or one to be seen `again`."""
        self.restore()
        run, labels = self.run, self._labels(self.run.sheet())
        try:
            check, problem = check_run(run, Reporter(quiet=True)), None
        except InputError as error:  # a slip in the spreadsheet need not stop the labelling
            check, problem = None, str(error)
        drawn = set(run.review_order[: drawn_count(run)])
        suggested = [at for at in run.suggested if at not in drawn]
        queues = {
            "check": run.review_order if not check or check.verdict == "undecided" else [],
            "teach": suggested,
        }
        waiting = (
            (later, at)
            for later in STEPS[STEPS.index(step) :]
            for at in self._can_be_shown(queues.get(later, ()))
            if at not in labels and at not in skipped
        )
        step, image = next(waiting, (STEPS[-1], None)) if again is None else (step, again)
        return {
            "step": step,
            "image": image,
            "name": None if image is None else Path(run.listed_path(image)).name,
            "choices": [] if image is None else self._choices(image),
            "check": check and vars(check) | {"sentence": str(check)},
            "taught": [sum(at in labels for at in suggested), len(suggested)],
            "next": self.next_run() if image is None and not problem else None,
            "problem": problem,
        }

    def label(self, answer: Answer, step: str) -> None:
        self.restore()
        held = self._labels(sheet := self.run.sheet()).get(answer.image)
        if held not in (None, self._spelt(sheet, [answer])[0][answer.image]):
            raise InputError(f"That image has meanwhile been labelled {held!r} elsewhere, which is kept.")
        undrawn = self.run.review_order[drawn_count(self.run) :]
        if step == "check" and answer.image in undrawn:
            draw_more(self.run, undrawn.index(answer.image) + 1)
        self._write([answer])
        self._given += [answer] * (held is None)
        self._undone = [undone for undone in self._undone if undone != answer]

    def undo(self, answer: Answer) -> None:
        """Only a label that this sitting gave, and that still stands."""
        self.restore()
        if answer in self._given:
            self._erase(answer)
            self._given.remove(answer)
            self._undone.append(answer)

    def _erase(self, answer: Answer) -> None:
        def without(content: bytes) -> bytes:
            sheet = review.Sheet(self._file, content)
            ours = answer.image, self._spelt(sheet, [answer])[0][answer.image]
            return sheet.edited(
                {row: "" for row in sheet.listing.rows if (self.run.image_at(row.path), row.label) == ours},
                [],
            )

        self._amend(without)

    def restore(self) -> None:
        """An older copy of the file lacks labels of this sitting, or has undone ones. Other edits stand."""
        run = self.run
        if read_summary(run.folder) != run.summary:
            raise InputError(f"{run.folder} now holds another run. Start `review` again.")
        if not os.path.lexists(self._file):
            paths = list(map(run.listed_path, run.review_order[: drawn_count(run)]))
            run_destination(run.folder).write({REVIEW: review.blank_file(paths)})
        labels = self._labels(sheet := run.sheet())
        if stale := [
            one for one in self._undone if labels.get(one.image) == self._spelt(sheet, [one])[0][one.image]
        ]:
            for answer in stale:
                self._erase(answer)
            self._reporter.say(f"{REVIEW} was saved with labels that you had undone, which are gone again.")
            labels = self._labels(sheet := run.sheet())
        typed = {run.image_at(row.path) for row in sheet.listing.rows if row.label}
        if lost := [answer for answer in self._given if answer.image not in typed]:
            self._write(lost)
            self._reporter.say(
                f"{REVIEW} was saved without labels from the page, which are back. `?` removes one."
            )
        self._given = [answer for answer in self._given if answer.image in labels] + lost

    def watch(self) -> None:
        """For idle moments. It waits for a second look, since a spreadsheet may be halfway through saving."""
        earlier, self._last_look = self._last_look, self._stamp()
        if earlier == self._last_look != self._last_restored:
            self.restore()
            self._last_restored = earlier

    def next_run(self) -> NextRun:
        truth = true_classes(self.run, self.run.sheet().listing)
        return next_run(self.run, sum(label >= 0 for label in truth.values()))

    def _stamp(self) -> tuple[int, int] | None:
        with suppress(OSError):
            return (status := self._file.stat()).st_mtime_ns, status.st_size
        return None

    def _labels(self, sheet: review.Sheet) -> dict[int | None, str]:
        rows = sheet.listing.rows
        return {self.run.image_at(row.path): row.label for row in rows if not self.run.is_blank(row.label)}

    def _can_be_shown(self, images: Iterable[int]) -> Iterator[int]:
        """Not an image's second listing, nor a dataset's item that has no picture."""
        run = self.run
        for at in images:
            path = run.listed_path(at)
            if run.image_at(path) == at and (path == run.names[at] or (run.folder / path).exists()):
                yield at

    def _choices(self, image: int) -> list[int]:
        """In the order of their names, which says nothing of who proposed them."""
        run = self.run
        likely = [int(run.before[image]), int(run.after[image]), *self._likely.get(image, ())]
        few = [at for at in dict.fromkeys(likely) if at >= 0][: review.CHOICES]
        every = range(len(run.classes))
        return sorted(every if len(every) <= _NUMBER_KEYS else few, key=lambda at: run.classes[at].casefold())

    def _spelt(self, sheet: review.Sheet, answers: Iterable[Answer]) -> tuple[dict[int, str], str | None]:
        """Names, unless the file counts classes from 0; and a new heading, if a number is ambiguous."""
        run, heading = self.run, sheet.listing.heading or ""
        numbered = numbered_classes(run, sheet.listing)
        by_row = any(whole_number(run.classes[at]) != number for number, at in numbered.items())
        by_row |= class_key(heading) in ("classindex", "classidx")
        none = next(
            (word for word in ("none", "none of these", *NO_CLASS) if not run.finder.matches(word)), ""
        )
        cells = {
            image: none if label < 0 else str(label) if by_row else as_text(run.classes[label]).strip()
            for image, label in answers
        }
        numbers = {*numbered, *(int(cell) for cell in cells.values() if cell.isdecimal())}
        ambiguous = len(readings(numbers, heading, run.classes)) > 1
        return cells, ("class_index" if by_row else "class_name") if ambiguous else None

    def _write(self, answers: list[Answer]) -> None:
        def with_labels(content: bytes) -> bytes:
            sheet = review.Sheet(self._file, content)
            cells, title = self._spelt(sheet, answers)
            rows = {self.run.image_at(row.path): row for row in sheet.listing.rows[::-1]}
            added = [(self.run.listed_path(at), cell) for at, cell in cells.items() if at not in rows]
            content = sheet.edited({rows[at]: cell for at, cell in cells.items() if at in rows}, added, title)
            if self._labels(review.Sheet(self._file, content)) != self._labels(sheet) | cells:
                raise InputError(
                    f"{self._file} would be misread with this label. Head its columns `path` and `label`."
                )
            return content

        self._amend(with_labels)

    def _amend(self, change: Callable[[bytes], bytes]) -> None:
        # The ledger would let a run delete a file that was written under its own kind of command.
        with (destination := Destination(self.run.folder, "review")).locked():
            destination.amend(REVIEW, change)
