"""`check`: what the labels in a run's `review.csv` say of it."""

from dataclasses import dataclass
from itertools import takewhile

from audoformer.data.classes import NO_CLASS
from audoformer.data.entries import class_key
from audoformer.data.list_files import Listing
from audoformer.data.typed_labels import HOW_TO_SAY, readings, two_readings, whole_number
from audoformer.errors import InputError, some_of
from audoformer.reporting import Reporter
from audoformer.reports.interval import gain_interval, labels_needed
from audoformer.reports.stored_run import StoredRun
from audoformer.runs import review
from audoformer.runs.destination import LOCK
from audoformer.runs.folder import run_destination
from audoformer.runs.names import REVIEW, REVIEW_DRAWN


@dataclass(frozen=True)
class Check:
    """What `review.csv` says. Gains are in points of accuracy over all the images not given to `labels`."""

    verdict: str
    """"better", "worse", "same" or "undecided"."""
    gain: float
    low: float
    """With `high`, the 95% interval of the `gain`."""
    high: float
    labelled: int
    changed: int
    """How many images the two models differ on."""
    labels_needed: int
    """About how many more would decide it; 0 once it is decided."""

    def __str__(self) -> str:
        if self.changed == 0:
            return "No prediction changed, so both models are equally accurate on these images."
        if self.labelled == 0:
            return f"No labels yet. Give some with `review`, or fill in the `label` column of {REVIEW}."
        basis = (
            f"from {self.labelled:,} label{'s' * (self.labelled > 1)} among the {self.changed:,} changed "
            "predictions. "
            "That is on the images that it was adapted on; on later ones, see the run's holdout agreement"
        )
        if self.verdict == "same":
            return f"The same accuracy, {basis}."
        if self.verdict == "undecided":
            return (
                f"Undecided: {self.gain:+.1f} points, 95% interval {self.low:+.1f} to "
                f"{self.high:+.1f}, {basis}. "
                f"It needs about {self.labels_needed:,} more labels."
            )
        least, most = sorted((abs(self.low), abs(self.high)))
        return (
            f"The adapted model is {self.verdict} by {abs(self.gain):.1f} points, "
            f"95% interval {least:.1f} to {most:.1f}, {basis}."
        )


def check_run(run: StoredRun, reporter: Reporter) -> Check:
    changed = len(run.review_order)
    truth = _counted(run, true_classes(run, run.sheet().listing), reporter) if changed else {}
    scores = [int(run.after[at] == label) - int(run.before[at] == label) for at, label in truth.items()]
    scored = max(int((~run.trained_on).sum()), 1)
    gain, low, high = (100 * images / scored for images in gain_interval(scores, changed))
    verdict = "better" if low > 0 else "worse" if high < 0 else "same" if low == high else "undecided"
    needed = labels_needed(scores, changed) if scores else min(changed, review.FIRST_DRAW)
    return Check(verdict, gain, low, high, len(scores), changed, needed * (verdict == "undecided"))


def draw_more(run: StoredRun, count: int) -> int:
    """Add the next images of the run's draw to `review.csv`, and return how many there were."""
    file, destination = run.folder / REVIEW, run_destination(run.folder)
    destination.require([REVIEW_DRAWN, LOCK])
    drawn = drawn_count(run) if file.exists() else 0
    further = run.review_order[drawn : drawn + count]

    def with_rows(content: bytes) -> bytes:
        sheet = review.Sheet(file, content)
        listed = {run.image_at(row.path) for row in sheet.listing.rows}
        return sheet.edited({}, [(run.listed_path(at), "") for at in further if at not in listed])

    with destination.locked():
        if not file.exists():
            destination.write({REVIEW: review.blank_file(list(map(run.listed_path, further)))})
        elif further:
            destination.amend(REVIEW, with_rows)
        destination.write({REVIEW_DRAWN: str(drawn + len(further)).encode()})
    return len(further)


def drawn_count(run: StoredRun) -> int:
    """It is kept apart from `review.csv`, from which the user may delete rows."""
    file = run.folder / REVIEW_DRAWN
    if file.exists() and not (file.is_file() and file.read_bytes().isdigit()):
        raise InputError(f"{file} must hold the number of images that were drawn. Move it.")
    return int(file.read_bytes()) if file.exists() else review.FIRST_DRAW


def numbered_classes(run: StoredRun, listing: Listing) -> dict[int, int]:
    """The class of each number in the file. All are names, or all count from 0."""
    numbers = {number for row in listing.rows if (number := _number(run, row.label)) is not None}
    fitting = {number for number in numbers if readings([number], listing.heading or "", run.classes)}
    if len(ways := readings(fitting, listing.heading or "", run.classes)) != 1:
        cause = two_readings(ways, run.classes) if ways else "some numbers are names, and others count from 0"
        raise InputError(f"{run.folder / REVIEW}: {cause}. {HOW_TO_SAY}")
    return ways[0]


def true_classes(run: StoredRun, listing: Listing) -> dict[int | str, int]:
    """By the image, or by the path of one that is not the run's. -1 is none of the classes."""
    file, numbered = run.folder / REVIEW, numbered_classes(run, listing)
    truth: dict[int | str, int] = {}
    for line, path, label in listing.rows:
        if run.is_blank(label):
            continue
        number, at = _number(run, label), run.image_at(path)
        matches = [numbered[number]] if number in numbered else run.finder.matches(label)
        if len(matches) != 1 and (matches or class_key(label) not in NO_CLASS):
            cause = "fits several classes" if matches else "is not one of the classes"
            raise InputError(
                f"{file}, line {line}: {label[:80]!r} {cause} "
                f"({some_of([run.classes[at] for at in matches] or run.classes)}). "
                "Write `none` for an image of no class, and leave the cell empty if you cannot tell."
            )
        found = matches[0] if matches else -1
        if truth.setdefault(path if at is None else at, found) != found:
            raise InputError(f"{file}, line {line}: this image has another label on an earlier line.")
    return truth


def _number(run: StoredRun, label: str) -> int | None:
    """A class may be called `2.0`, which is then no row."""
    return None if label in run.finder.classes and not label.isdecimal() else whole_number(label)


def _counted(run: StoredRun, truth: dict[int | str, int], reporter: Reporter) -> dict[int, int]:
    """The labels that are a random sample, in the order of the draw."""
    drawn = run.review_order[: drawn_count(run)]
    # `--more` may draw an image that was labelled as a suggestion. It waits until the labelling gets there.
    suggested = set(run.suggested) - set(drawn[: review.FIRST_DRAW])
    reached = max(
        (turn for turn, at in enumerate(drawn, 1) if at in truth and at not in suggested), default=0
    )
    drawn = [*drawn[:reached], *takewhile(truth.__contains__, drawn[reached:])]
    if unused := len(truth.keys() - {*drawn, *suggested}):
        reporter.warn(
            f"{unused:,} labelled rows are left out: this run did not draw those images, or "
            "was trained on them."
        )
    return {at: truth[at] for at in drawn if at in truth}
