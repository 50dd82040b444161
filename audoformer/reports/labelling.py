"""The logic behind the page of `review`: which image comes next, and what an answer, a skip or an undo does.

The page has three steps. "check" shows random changed images until their labels tell whether the run helped.
"teach" shows the images whose labels would teach the model most. "adapt" gives the command that uses them.
"""

import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from audoformer.errors import InputError
from audoformer.reporting import Reporter
from audoformer.reports.checking import check_run, draw_more, drawn_count, true_classes
from audoformer.reports.next_run import NextRun, next_run
from audoformer.reports.progress import STEPS, Move, load_progress, save_progress
from audoformer.reports.review_file import Answer, ReviewFile
from audoformer.reports.stored_run import StoredRun
from audoformer.runs import review
from audoformer.runs.destination import LOCK
from audoformer.runs.folder import read_summary, run_destination
from audoformer.runs.names import REVIEW

_MOST_CLASSES_SHOWN = 10


class Labelling:
    """One user's review of a run. The labels are only in `review.csv`. One thread at a time may call."""

    def __init__(self, run: StoredRun, reporter: Reporter) -> None:
        self.run = run
        self._reporter = reporter
        self._file = ReviewFile(run)
        likely_rows, likely_classes = run.analysis["likely_rows"], run.analysis["likely_classes"]
        self._likely_classes = dict(zip(likely_rows.tolist(), likely_classes.tolist(), strict=True))
        self._undone: list[Answer] = []

        run_destination(run.folder).require([LOCK])
        if not self._file.path.exists():
            draw_more(run, review.FIRST_DRAW)
        check_run(run, reporter)  # a mistake in the file is reported before the page opens
        self._last_seen = self._last_restored = self._file_version()

        self.progress = load_progress(run)
        # What the user changed in the file while the page was closed stands.
        held = self._file.held(self._answers())
        self._forget([answer for answer in self._answers() if answer not in held])
        save_progress(run, self.progress)

    def state(self, show_again: int | None = None) -> dict[str, Any]:
        """All that the page shows, with the next image that waits, unless one is to be shown again."""
        self.restore()
        run = self.run
        labelled = self._file.labels()
        check, problem = None, None
        try:
            check = check_run(run, Reporter(quiet=True))
        except InputError as error:  # a slip in the spreadsheet need not stop the labelling
            problem = str(error)

        drawn = set(run.review_order[: drawn_count(run)])
        suggested = [image for image in run.suggested if image not in drawn]
        is_decided = check is not None and check.verdict != "undecided"
        queues = {"check": [] if is_decided else run.review_order, "teach": suggested, "adapt": []}
        skipped = {move.image for move in self.progress.moves if move.label is None}
        if show_again is None:
            step, image = self._next_image(queues, done={*labelled, *skipped})
        else:
            step, image = self.progress.step, show_again

        last = self.progress.moves[-1] if self.progress.moves else None
        return {
            "step": step,
            "image": image,
            "name": None if image is None else self._file_name(image),
            "choices": [] if image is None else self._choices(image),
            "last": last._asdict() | {"name": self._file_name(last.image)} if last else None,
            "skipped": len(skipped),
            "check": asdict(check) | {"sentence": str(check)} if check else None,
            "taught": [sum(image in labelled for image in suggested), len(suggested)],
            "next": self.next_run() if image is None and not problem else None,
            "problem": problem,
        }

    def go_to(self, step: str) -> None:
        self.restore()
        self.progress.step = step
        save_progress(self.run, self.progress)

    def label(self, answer: Answer, step: str) -> None:
        """Save an answer, unless the image has a label already."""
        self.restore()
        earlier_label = self._file.labels().get(answer.image)
        if earlier_label is not None:
            if self._file.held([answer]):
                return
            raise InputError(
                f"That image has meanwhile been labelled {earlier_label!r} elsewhere, which is kept."
            )
        undrawn = self.run.review_order[drawn_count(self.run) :]
        if step == "check" and answer.image in undrawn:
            draw_more(self.run, undrawn.index(answer.image) + 1)
        self._file.write([answer])
        if answer in self._undone:
            self._undone.remove(answer)
        self._record(Move(answer.image, answer.label, step))

    def skip(self, image: int, step: str) -> None:
        self.restore()
        self._record(Move(image, None, step))

    def unskip(self) -> None:
        """Start again from the first step, with the skipped images back in their queues."""
        self.progress.moves = [move for move in self.progress.moves if move.label is not None]
        self.go_to(STEPS[0])

    def undo(self, image: int, label: int | None) -> bool:
        """Take back a label or a skip of the page's, and return whether there was one."""
        self.restore()
        moves = [move for move in self.progress.moves if (move.image, move.label) == (image, label)]
        if not moves:
            return False
        if label is not None:
            self._file.erase(Answer(image, label))
            self._undone.append(Answer(image, label))
        self.progress.moves.remove(moves[-1])
        self.progress.step = moves[-1].step
        save_progress(self.run, self.progress)
        return True

    def restore(self) -> None:
        """Repair the file if a spreadsheet has saved an older copy over it.

        Such a copy lacks the page's later labels, and may have some that were undone. Other edits stand.
        """
        if read_summary(self.run.folder) != self.run.summary:
            raise InputError(f"{self.run.folder} now holds another run. Start `review` again.")
        self._file.create_if_missing()

        revived = self._file.held(self._undone)
        for answer in revived:
            self._file.erase(answer)
        if revived:
            self._reporter.say(f"{REVIEW} was saved with labels that you had undone, which are gone again.")

        with_text = self._file.images_with_text()
        lost = [answer for answer in self._answers() if answer.image not in with_text]
        if lost:
            self._file.write(lost)
            self._reporter.say(
                f"{REVIEW} was saved without labels from the page, which are back. `?` removes one."
            )
        labelled = self._file.labels()
        self._forget([answer for answer in self._answers() if answer.image not in labelled])

    def watch(self) -> None:
        """Call `restore` when the file has changed. The server calls this while it is idle."""
        previous, self._last_seen = self._last_seen, self._file_version()
        # The file must be the same at two looks, since a spreadsheet may be halfway through saving it.
        if self._last_seen == previous and self._last_seen != self._last_restored:
            self.restore()
            self._last_restored = previous

    def next_run(self) -> NextRun:
        truth = true_classes(self.run, self.run.sheet().listing)
        return next_run(self.run, list(truth.values()))

    def _answers(self) -> list[Answer]:
        """The labels that the page has given."""
        return [Answer(move.image, move.label) for move in self.progress.moves if move.label is not None]

    def _record(self, move: Move) -> None:
        self.progress.moves.append(move)
        self.progress.step = move.step
        save_progress(self.run, self.progress)

    def _forget(self, answers: list[Answer]) -> None:
        """Take answers out of the history, so that they are neither restored nor undone."""
        self.progress.moves = [
            move for move in self.progress.moves if (move.image, move.label) not in answers
        ]

    def _file_version(self) -> tuple[int, int] | None:
        try:
            status = self._file.path.stat()
        except OSError:
            return None
        return status.st_mtime_ns, status.st_size

    def _file_name(self, image: int) -> str:
        return Path(self.run.listed_path(image)).name

    def _next_image(self, queues: dict[str, list[int]], done: set[int | None]) -> tuple[str, int | None]:
        """The first image that waits in the present step or a later one, and its step."""
        for step in STEPS[STEPS.index(self.progress.step) :]:
            for image in queues[step]:
                if image not in done and self._can_be_shown(image):
                    return step, image
        return STEPS[-1], None

    def _can_be_shown(self, image: int) -> bool:
        """False for the second listing of an image, and for a dataset's item that has no picture."""
        path = self.run.listed_path(image)
        if self.run.image_at(path) != image:
            return False
        return path == self.run.names[image] or (self.run.folder / path).exists()

    def _choices(self, image: int) -> list[int]:
        """The classes to offer. They are sorted by name, so that the order hides which model gave which."""
        run = self.run
        classes = list(range(len(run.classes)))
        if len(classes) > _MOST_CLASSES_SHOWN:
            likely = [int(run.before[image]), int(run.after[image]), *self._likely_classes.get(image, ())]
            classes = [index for index in dict.fromkeys(likely) if index >= 0][: review.CHOICES]
        return sorted(classes, key=lambda index: run.classes[index].casefold())


def digit_keys(classes: Sequence[str]) -> str:
    """What a digit key does in the page. It must never save one class when it is the name of another.

    "name": each name has one digit of its own, as in `0` to `9` or `grade 1` to `grade 4`, which saves it.
    "search": a name starts with a digit, or most names have some, so digits are typed into the search.
    "position": classes are not known by numbers, so 1 is the first choice and 0 is none of the classes.
    """
    digits = [re.sub(r"[^0-9]", "", name) for name in classes]
    if all(len(own) == 1 for own in digits) and len(set(digits)) == len(classes):
        return "name"
    with_digits = sum(1 for own in digits if own)
    if 2 * with_digits > len(classes) or any(name[:1].isdecimal() for name in classes):
        return "search"
    return "position"
