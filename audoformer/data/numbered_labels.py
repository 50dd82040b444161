"""Check that numeric labels count the model's classes, and not the data's own list of classes."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from audoformer.data.class_files import read_class_list
from audoformer.data.classes import ClassFinder, are_nameless
from audoformer.data.entries import Entry
from audoformer.data.typed_labels import announces_indices
from audoformer.errors import InputError
from audoformer.reporting import Reporter

CLASS_LISTS = (
    *("classes.txt", "classnames.txt", "class_names.txt", "labels.txt", "classes.json", "class_names.json"),
    *("id2label.json", "label2id.json", "class_to_idx.json", "label_map.json", "data.yaml"),
)
"""The files in which data sets say which class each number is."""


def resolve_numbers(
    entries: list[Entry],
    heading: str | None,
    folders: Sequence[Path],
    classes: Sequence[str],
    reporter: Reporter,
) -> list[Entry]:
    """The entries, with names in place of numbers if a class list in one of the `folders` gives them.

    Otherwise the numbers stay indices of the model's `classes`. That gets a warning unless the images' own
    folders or the column's `heading` confirm it.
    """
    # Many images share a number and a folder, so each pair is looked at once.
    pairs: dict[tuple[int, str], int] = {}
    for entry in entries:
        if isinstance(entry.label, int) and entry.label >= 0:
            pair = entry.label, entry.place.parent.name
            pairs[pair] = pairs.get(pair, 0) + 1
    if not pairs or not classes:
        return entries

    finder = ClassFinder(classes)
    numbers = {number for number, _ in pairs}
    in_class_folders = [(number, folder) for number, folder in pairs if finder.matches(folder)]
    contradicted = [
        (number, folder) for number, folder in in_class_folders if number not in finder.matches(folder)
    ]
    if in_class_folders and not contradicted:
        return entries

    list_name, names = _class_list_in(folders, max(numbers) + 1, finder)
    differing = [
        number for number in sorted(numbers) if names and number not in finder.matches(names[number])
    ]
    if differing:
        reporter.warn(
            f"The labels are numbers, and {list_name} counts the classes otherwise than the model does. "
            f"They are read by {list_name}, so {differing[0]} is '{names[differing[0]]}'."
        )
        return [_with_name(entry, names) for entry in entries]
    if max(numbers) >= len(classes):
        return entries  # `label_indices` refuses it, with its line

    if contradicted:
        number, folder = contradicted[0]
        count = sum(pairs[pair] for pair in contradicted)
        reporter.warn(
            f"The list's numbers give {count:,} images a class other than their folder's: {number} is the "
            f"model's '{classes[number]}', not '{folder}'. If it counts otherwise, give names or the folder."
        )
    elif min(numbers) == 1:
        reporter.warn(
            f"No label is 0, and 1 is taken for the model's second class, '{classes[1]}'. If the list counts "
            "from 1, or has -1 for a class, give names."
        )
    elif not names and not announces_indices(heading) and _are_words(classes):
        number = min(numbers)
        reporter.warn(
            f"The labels are numbers, and nothing shows that they count the model's {len(classes):,} "
            f"classes, in which {number} is '{classes[number]}'. Give names, or list the data's classes in "
            f"the order of their numbers in a {CLASS_LISTS[0]} beside the labels."
        )
    return entries


def _are_words(classes: Sequence[str]) -> bool:
    return not are_nameless(classes) and not all(name.isdecimal() for name in classes)


def _class_list_in(folders: Sequence[Path], count: int, finder: ClassFinder) -> tuple[str, list[str]]:
    """The file name and the classes of the first list that has `count` or more, some of them the model's."""
    for folder in folders:
        for file_name in CLASS_LISTS:
            if not (folder / file_name).is_file():
                continue
            with suppress(InputError):  # a file of that name may be something else
                names = read_class_list(folder / file_name)
                if len(names) >= count and finder.names_any_of(names):
                    return file_name, names
    return "", []


def _with_name(entry: Entry, names: list[str]) -> Entry:
    if isinstance(entry.label, int) and entry.label >= 0:
        return entry._replace(label=names[entry.label])
    return entry
