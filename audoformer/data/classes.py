"""Turn a listing's labels into indices of a model's classes."""

from collections import Counter
from collections.abc import Sequence

from audoformer.data.entries import Entry, class_key
from audoformer.errors import InputError, some_of
from audoformer.reporting import Reporter

UNLABELLED = -1
_MAX_CLASSES = 100_000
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
        classes = sorted(map(str, labels))
    if len(classes) < 2:
        raise InputError(f"The source needs at least two classes; it has only '{classes[0]}'.")
    if {class_key(name) for name in classes} <= _SPLIT_NAMES and "train" in map(class_key, classes):
        raise InputError(f"{some_of(classes)} look like splits, not classes: give the folder of one of them.")
    return classes


def _names_for_indices(entries: Sequence[Entry], reporter: Reporter) -> list[str]:
    count = max(int(entry.label or 0) for entry in entries) + 1
    if not 0 < count <= _MAX_CLASSES:
        raise InputError(f"Labels must count classes from 0 to at most {_MAX_CLASSES:,}, not to {count - 1}.")
    folders = sorted({entry.path.parent.name for entry in entries})
    if len(folders) != count:
        return [str(index) for index in range(count)]
    if moved := sum(folders[int(entry.label or 0)] != entry.path.parent.name for entry in entries):
        reporter.warn(
            f"The list's labels count the folder names in sorted order, which gives {moved:,} images "
            "a class other than their folder's."
        )
    return folders


def label_indices(entries: Sequence[Entry], classes: Sequence[str], reporter: Reporter) -> list[int]:
    """Each entry's class, or UNLABELLED. Names match by name, never by position."""
    keys = Counter(map(class_key, classes))
    by_key = {class_key(name): at for at, name in enumerate(classes) if keys[class_key(name)] == 1}
    by_name = {name: at for at, name in enumerate(classes)}
    index_of: dict[str | int | None, int] = {None: UNLABELLED, UNLABELLED: UNLABELLED}
    unknown = []
    for label in dict.fromkeys(entry.label for entry in entries):
        if isinstance(label, int) and 0 <= label < len(classes):
            index_of[label] = label
        elif isinstance(label, int) and label != UNLABELLED:
            raise InputError(f"Label {label} is out of range: the classes are 0 to {len(classes) - 1}.")
        elif isinstance(label, str):
            index_of[label] = by_name.get(label, by_key.get(class_key(label), UNLABELLED))
            if index_of[label] == UNLABELLED:
                unknown.append(label)
    indices = [index_of[entry.label] for entry in entries]
    if unknown and max(indices) == UNLABELLED:
        reporter.say(f"Taking the images as unlabelled: the model has no class named {some_of(unknown, 3)}.")
    elif unknown:
        reporter.warn(f"Left out of the accuracy, because the model has no such class: {some_of(unknown)}.")
    return indices
