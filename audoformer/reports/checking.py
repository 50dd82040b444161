"""`check`: whether an adaptation helped, by the labels in its `review.csv`."""

from dataclasses import dataclass

from audoformer.data.classes import NO_CLASS
from audoformer.data.entries import class_key
from audoformer.data.list_files import Listing
from audoformer.data.typed_labels import HOW_TO_SAY, readings, two_readings, whole_number
from audoformer.errors import InputError, some_of
from audoformer.reporting import Reporter
from audoformer.reports.interval import gain_interval, labels_needed
from audoformer.reports.stored_run import StoredRun
from audoformer.reports.wording import counted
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
    """About how many more would decide it; 0 once it is decided, or if no more can be drawn."""

    def __str__(self) -> str:
        if self.changed == 0:
            return "No prediction changed, so both models are equally accurate on these images."
        if self.labelled == 0 and self.verdict == "same":
            return "The models differ only on images whose labels the run was given, which cannot score it."
        if self.labelled == 0:
            return f"No labels yet. Give some with `review`, or fill in the `label` column of {REVIEW}."
        basis = f"from {counted(self.labelled, 'label')} among the {self.changed:,} changed predictions"
        if self.verdict == "undecided":
            outlook = f"It needs about {counted(self.labels_needed, 'more label')}."
            if not self.labels_needed:
                outlook = "The run has no more images to draw, so any difference is too small to show."
            return (
                f"Undecided: {self.gain:+.1f} points, 95% interval {self.low:+.1f} to {self.high:+.1f}, "
                f"{basis}. {outlook}"
            )
        scope = "That is on the images that it was adapted on."
        if self.verdict == "same":
            return f"The same accuracy, {basis}. {scope}"
        least, most = sorted((abs(self.low), abs(self.high)))
        return (
            f"The adapted model is {self.verdict} by {abs(self.gain):.1f} points, "
            f"95% interval {least:.1f} to {most:.1f}, {basis}. {scope}"
        )


def check_run(run: StoredRun, reporter: Reporter) -> Check:
    """Compare the two models on the labelled images of the run's random draw."""
    # A draw from the changed images of a fair sample is also a random draw from all the changed images.
    changed = run.summary.changed_predictions - int((run.trained_on & (run.before != run.after)).sum())
    sample = _random_sample(run, true_classes(run, run.sheet().listing), reporter) if changed else {}
    scores = [
        int(run.after[image] == label) - int(run.before[image] == label) for image, label in sample.items()
    ]
    scored_images = max(int((~run.trained_on).sum()), 1)
    gain, low, high = (100 * images / scored_images for images in gain_interval(scores, changed))
    needed = 0
    if low > 0:
        verdict = "better"
    elif high < 0:
        verdict = "worse"
    elif low == high:
        verdict = "same"
    else:
        verdict = "undecided"
        needed = labels_needed(scores, changed) if scores else review.FIRST_DRAW
        needed = min(needed, len(run.review_order) - len(scores))
    return Check(verdict, gain, low, high, len(scores), run.summary.changed_predictions, needed)


def draw_more(run: StoredRun, count: int) -> int:
    """Add the next images of the run's draw to `review.csv`, and return how many there were."""
    file = run.folder / REVIEW
    destination = run_destination(run.folder)
    destination.require([REVIEW_DRAWN, LOCK])
    drawn = drawn_count(run) if file.exists() else 0
    further = run.review_order[drawn : drawn + count]

    def add_rows(content: bytes) -> bytes:
        sheet = review.Sheet(file, content)
        listed = {run.image_at(row.path) for row in sheet.listing.rows}
        return sheet.edited({}, [(run.listed_path(image), "") for image in further if image not in listed])

    with destination.locked():
        if not file.exists():
            destination.write({REVIEW: review.blank_file([run.listed_path(image) for image in further])})
        elif further:
            destination.amend(REVIEW, add_rows)
        destination.write({REVIEW_DRAWN: str(drawn + len(further)).encode()})
    return len(further)


def drawn_count(run: StoredRun) -> int:
    """How many images have been drawn. It has its own file, since `review.csv` may lose rows."""
    file = run.folder / REVIEW_DRAWN
    if not file.exists():
        return review.FIRST_DRAW
    if not (file.is_file() and file.read_bytes().isdigit()):
        raise InputError(f"{file} must hold the number of images that were drawn. Move it.")
    return int(file.read_bytes())


def numbered_classes(run: StoredRun, listing: Listing) -> dict[int, int]:
    """The class that each number among the labels means. Either all are names, or all count from 0."""
    heading = listing.heading or ""
    numbers = set()
    for row in listing.rows:
        number = _as_number(run, row.label)
        if number is not None and readings([number], heading, run.classes):
            numbers.add(number)
    possible = readings(numbers, heading, run.classes)
    if len(possible) == 1:
        return possible[0]
    if possible:
        cause = two_readings(possible, run.classes)
    else:
        cause = "some numbers are names, and others count from 0"
    raise InputError(f"{run.folder / REVIEW}: {cause}. {HOW_TO_SAY}")


def true_classes(run: StoredRun, listing: Listing) -> dict[int | str, int]:
    """The class that `review.csv` gives each labelled image, or -1 for none of the classes.

    An image that is not one of the run's is keyed by its path.
    """
    file = run.folder / REVIEW
    numbered = numbered_classes(run, listing)
    truth: dict[int | str, int] = {}
    for line, path, label in listing.rows:
        if run.is_blank(label):
            continue
        number = _as_number(run, label)
        matches = [numbered[number]] if number in numbered else run.finder.matches(label)
        if len(matches) == 1:
            true_class = matches[0]
        elif not matches and class_key(label) in NO_CLASS:
            true_class = -1
        else:
            cause = "fits several classes" if matches else "is not one of the classes"
            candidates = [run.classes[index] for index in matches] or run.classes
            raise InputError(
                f"{file}, line {line}: {label[:80]!r} {cause} ({some_of(candidates)}). "
                "Write `none` for an image of no class, and leave the cell empty if you cannot tell."
            )
        image = run.image_at(path)
        if truth.setdefault(path if image is None else image, true_class) != true_class:
            raise InputError(f"{file}, line {line}: this image has another label on an earlier line.")
    return truth


def _as_number(run: StoredRun, label: str) -> int | None:
    """The whole number in a cell. `2.0` is the number 2, unless a class has that very name."""
    if label in run.finder.classes and not label.isdecimal():
        return None
    return whole_number(label)


def _random_sample(run: StoredRun, truth: dict[int | str, int], reporter: Reporter) -> dict[int, int]:
    """Those of the labels that are a random sample of the changed images, in the order of the draw."""
    drawn = run.review_order[: drawn_count(run)]
    # `--more` may draw an image that was already labelled as a suggestion. Counting it ahead of its turn
    # would favour the suggested images, so it counts only once the labelling has reached it.
    suggested = set(run.suggested) - set(drawn[: review.FIRST_DRAW])
    reached = 0
    for turn, image in enumerate(drawn, 1):
        if image in truth and (image not in suggested or turn == reached + 1):
            reached = turn
    unused = truth.keys() - {*drawn, *suggested}
    if unused:
        reporter.warn(
            f"{len(unused):,} labelled rows are left out: this run did not draw those images, or "
            "was trained on them."
        )
    return {image: truth[image] for image in drawn[:reached] if image in truth}
