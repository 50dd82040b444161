"""Decide what the text in a label column means: a class's name, a class's index, or a missing label."""

from collections.abc import Collection, Sequence
from pathlib import Path

from audoformer.data.classes import NO_CLASS, ClassFinder, is_gap
from audoformer.data.columns import NUMBER
from audoformer.data.entries import class_key
from audoformer.data.list_files import Listing
from audoformer.reporting import Reporter

HOW_TO_SAY = "Head the column `class_name` for names, or `class_index` for numbers from 0."


def whole_number(label: str) -> int | None:
    """The integer that a label spells. pandas writes 1 as 1.0 in a column with gaps, NumPy as 1.000e+00."""
    if not NUMBER.fullmatch(label):
        return None
    number = float(label.replace(",", "."))
    return int(number) if number.is_integer() else None


def announces_indices(heading: str | None) -> bool:
    return class_key(heading or "") in ("classindex", "classidx")


def _announces_names(heading: str) -> bool:
    return class_key(heading) in ("classname", "labelname")


def readings(numbers: Collection[int], heading: str, classes: Sequence[str]) -> list[dict[int, int]]:
    """The distinct ways to map all these numbers to class indices: as the classes' names, and as indices.

    There are two where classes are named by numbers, as `1`, `2` and `3` are, and the heading does not say.
    """
    as_names = {int(name): index for index, name in enumerate(classes) if name.isdecimal()}
    as_indices = {index: index for index in range(len(classes))}
    if announces_indices(heading):
        allowed = [as_indices]
    elif _announces_names(heading) and as_names:
        allowed = [as_names]
    else:
        allowed = [as_names, as_indices]

    distinct = []
    for mapping in allowed:
        if all(number in mapping for number in numbers):
            reading = {number: mapping[number] for number in numbers}
            if reading not in distinct:
                distinct.append(reading)
    return distinct


def two_readings(ways: list[dict[int, int]], classes: Sequence[str]) -> str:
    """An example of how the two results of `readings` differ, for a message."""
    as_names = ways[0]
    number = next(number for number, index in as_names.items() if index != number)
    return (
        f"{number} could be the class '{classes[as_names[number]]}' or, counted from 0, '{classes[number]}'"
    )


def meanings(
    file: Path, listing: Listing, classes: Sequence[str], reporter: Reporter
) -> dict[str, str | int]:
    """For each label of a list, the class name or the index that it means. A missing label has no item.

    A word for "none of the classes" is an answer, and stays as it is even among numbers.
    Python's `None` is no such word.
    """
    finder = ClassFinder(classes)
    words = {row.label for row in listing.rows if classes and row.label != "None"}
    no_class = {word for word in words if class_key(word) in NO_CLASS and not finder.matches(word)}
    others = listing._replace(rows=[row for row in listing.rows if row.label not in no_class])
    return _class_meanings(file, others, classes, reporter) | {word: word for word in no_class}


def _class_meanings(
    file: Path, listing: Listing, classes: Sequence[str], reporter: Reporter
) -> dict[str, str | int]:
    """For each label of a list, the class name or the index that it means. A missing label has no item."""
    labels = {row.label for row in listing.rows if row.label}
    if listing.has_class_names:
        return {label: label for label in labels}

    # A source has no classes yet, so its folders show whether `None` or `2` is a name.
    folders = set() if classes else {Path(row.path).parent.name for row in listing.rows}
    finder = ClassFinder(classes)
    for label in sorted(filter(is_gap, labels)):
        if finder.matches(label) or label in folders:
            reporter.warn(
                f"{file}: '{label}' is taken for the class of that name. Leave a missing label empty."
            )
        else:
            labels.remove(label)

    as_names: dict[str, str | int] = {label: label for label in labels}
    numbers: dict[str, int] = {}
    for label in labels:
        number = whole_number(label)
        if number is None:
            return as_names
        numbers[label] = number
    if listing.heading is None or announces_indices(listing.heading):
        return dict(numbers)

    # In a table, numbers that are also the names of classes are read as names.
    ways = readings(set(numbers.values()), listing.heading, classes)
    if len(ways) > 1:
        reporter.warn(f"{file}: {two_readings(ways, classes)}. It is taken for the name. {HOW_TO_SAY}")
    if labels <= {*classes, *folders}:
        return as_names
    if ways and any(index != number for number, index in ways[0].items()):
        return {label: classes[ways[0][number]] for label, number in numbers.items()}
    return dict(numbers)
