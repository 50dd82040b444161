"""Turn a listing's labels into indices of a model's classes."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from audoformer.data.entries import Entry, class_key
from audoformer.errors import InputError, some_of
from audoformer.reporting import Reporter

UNLABELLED = -1
MAX_CLASSES = 100_000
# What someone who labels images writes in place of a class, as `class_key` spells it.
NO_CLASS = ("none", "noneofthese", "other", "unknown")
CANNOT_TELL = ("", "?", "na", "n/a", "nan", "-")
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}


def source_classes(entries: Sequence[Entry], reporter: Reporter) -> list[str]:
    """The classes that a labelled set defines, in the model's order."""
    if bare := [str(entry.path) for entry in entries if entry.label in (None, UNLABELLED)]:
        raise InputError(
            "Every source image needs a class: put it in a folder named for the class, or give a list with "
            f"labels. These have none: {some_of(bare, 3)}."
        )
    labels = {entry.label for entry in entries}
    if all(isinstance(label, int) for label in labels):
        classes = _names_for_indices(entries, reporter)
    else:
        classes = _one_spelling_each(entries)
    require_class_count(len(classes))
    if len(classes) < 2:
        raise InputError(f"The source needs at least two classes; it has only '{classes[0]}'.")
    if {class_key(name) for name in classes} <= _SPLIT_NAMES and "train" in map(class_key, classes):
        raise InputError(f"{some_of(classes)} look like splits, not classes: give the folder of one of them.")
    return classes


def require_class_count(count: int) -> None:
    if count > MAX_CLASSES:
        raise InputError(f"{count:,} classes are more than the limit of {MAX_CLASSES:,}.")


def _one_spelling_each(entries: Sequence[Entry]) -> list[str]:
    """Folders that differ in case are different classes. A list's `Mug` and `mug` are one, typed twice."""
    spellings = Counter(str(entry.label) for entry in entries)
    folders = {part for parent in {entry.path.parent for entry in entries} for part in parent.parts}
    classes = {name for name in spellings if name in folders}
    keys = set(map(class_key, classes))
    for name, _ in spellings.most_common():
        if class_key(name) not in keys:
            keys.add(class_key(name))
            classes.add(name)
    return sorted(classes)


def _names_for_indices(entries: Sequence[Entry], reporter: Reporter) -> list[str]:
    count = max(int(entry.label or 0) for entry in entries) + 1
    if not 0 < count <= MAX_CLASSES:
        raise InputError(f"Labels must count classes from 0 to at most {MAX_CLASSES:,}, not to {count - 1}.")
    folders = sorted({entry.path.parent.name for entry in entries})
    if len(folders) != count:
        return [str(index) for index in range(count)]
    if moved := sum(folders[int(entry.label or 0)] != entry.path.parent.name for entry in entries):
        reporter.warn(
            f"The list's labels count the folder names in sorted order, which gives {moved:,} images "
            "a class other than their folder's."
        )
    return folders


class ClassFinder:
    """Finds classes by name: as it is spelt, else loosely, else as one of ImageNet's `mug, coffee mug`."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._exact = {name: [at] for at, name in enumerate(classes)}
        self._loose: dict[str, list[int]] = defaultdict(list)
        self._synonyms: dict[str, list[int]] = defaultdict(list)
        for at, name in enumerate(classes):
            self._loose[class_key(name)].append(at)
            for synonym in {class_key(part) for part in re.sub(r" \(\d+\)$", "", name).split(",")}:
                self._synonyms[synonym].append(at)

    def matches(self, name: str) -> list[int]:
        # The apostrophe is the one that keeps a name in our own CSV from being a formula.
        key = class_key(re.sub(r"^'(?=\s*[=+@-])", "", name))
        return self._exact.get(name) or self._loose.get(key) or self._synonyms.get(key, [])


def label_indices(entries: Sequence[Entry], classes: Sequence[str], reporter: Reporter) -> list[int]:
    """Each entry's class, or UNLABELLED. Names match by name, never by position."""
    finder = ClassFinder(classes)
    index_of: dict[str | int | None, int] = {None: UNLABELLED, UNLABELLED: UNLABELLED}
    unknown = []
    for label in dict.fromkeys(entry.label for entry in entries):
        if isinstance(label, int) and 0 <= label < len(classes):
            index_of[label] = label
        elif isinstance(label, int) and label != UNLABELLED:
            path, _, listed_at = next(entry for entry in entries if entry.label == label)
            place = "{}, line {}".format(*listed_at) if listed_at else path
            raise InputError(f"{place}: Label {label} is out of range: {_numbering(classes)}.")
        elif isinstance(label, str):
            matches = finder.matches(label)
            index_of[label] = matches[0] if len(matches) == 1 else UNLABELLED
            if index_of[label] == UNLABELLED:
                unknown.append(label)
    indices = [index_of[entry.label] for entry in entries]
    if any(isinstance(label, int) and label >= 0 and classes[label] != str(label) for label in index_of):
        reporter.say(f"The labels are numbers: {_numbering(classes)}.")
    if unknown and max(indices) == UNLABELLED:
        reporter.say(f"Taking the images as unlabelled: the model has no class named {some_of(unknown, 3)}.")
    elif unknown:
        reporter.warn(f"Left out of the accuracy, because the model has no such class: {some_of(unknown)}.")
    return indices


def _numbering(classes: Sequence[str]) -> str:
    return f"the classes are 0 to {len(classes) - 1}, in the order {some_of(classes, 3)}"
