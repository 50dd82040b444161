"""Find a source's classes, and turn the labels of listed images into indices of a model's classes."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import islice

from audoformer.data.entries import Entry, class_key, splits_in
from audoformer.data.sources import Member
from audoformer.errors import InputError, some_of
from audoformer.reporting import Reporter

UNLABELLED = -1
MAX_CLASSES = 100_000
# What someone who labels images writes in place of a class, as `class_key` spells it.
NO_CLASS = ("none", "noneofthese", "other", "unknown")
CANNOT_TELL = ("", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "-", "--")

_CELLS_SAMPLED = 1000
_HOW_TO_NAME = (
    "give --classes a file with every name in the head's order: torchvision's ImageFolder sorts them "
    "as 1, 10, 2, B, a, and timm as 1, 2, 10, a, B."
)


def is_gap(label: str) -> bool:
    """Whether a label is how people, spreadsheets, R, SQL or Python write a missing value."""
    return label.strip().lower() in (*CANNOT_TELL, "none")


def are_nameless(classes: Sequence[str]) -> bool:
    """Whether the classes are known by their indices alone, as a bare checkpoint's are."""
    return all(name in (str(index), f"LABEL_{index}") for index, name in enumerate(classes))


def require_class_count(count: int) -> None:
    if count > MAX_CLASSES:
        raise InputError(f"{count:,} classes are more than the limit of {MAX_CLASSES:,}.")


class ClassFinder:
    """Finds a model's classes by name."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = {name: [index] for index, name in enumerate(classes)}
        self._by_key: dict[str, list[int]] = defaultdict(list)
        self._by_synonym: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(classes):
            self._by_key[class_key(name)].append(index)
            # ImageNet's names are lists of synonyms, and a repeated name has a number: `crane (2)`.
            synonyms = re.sub(r" \(\d+\)$", "", name).split(",")
            for key in set(map(class_key, synonyms)):
                self._by_synonym[key].append(index)

    def matches(self, name: str) -> list[int]:
        """The indices of the classes with this name: exactly, else loosely, by synonym or by WordNet id."""
        # Our own CSV files put an apostrophe before a name that a spreadsheet would take for a formula.
        key = class_key(re.sub(r"^'(?=\s*[=+@-])", "", name))
        found = self.classes.get(name) or self._by_key.get(key) or self._by_synonym.get(key)
        if found:
            return found
        if re.fullmatch(r"n\d{8}", name) and name in _imagenet_names():
            return self.classes.get(_imagenet_names()[name], [])
        return []

    def matches_or_index(self, name: str) -> list[int]:
        """Like `matches`, but a number that names no class is taken for an index."""
        found = self.matches(name)
        if not found and re.fullmatch(r"\d{1,9}", name) and int(name) < len(self.classes):
            return [int(name)]
        return found

    def names_most_of(self, cells: Sequence[str]) -> bool:
        """Whether most of the distinct values at the top of a column are names of classes."""
        values = {cell for cell in cells[:_CELLS_SAMPLED] if cell}
        return 2 * sum(map(self._is_class_in_words, values)) > len(values)

    def names_any_of(self, cells: Sequence[str]) -> bool:
        """Whether any of a column's first distinct values is the name of a class."""
        return any(map(self._is_class_in_words, islice(dict.fromkeys(cells), _CELLS_SAMPLED)))

    def _is_class_in_words(self, cell: str) -> bool:
        """A number proves nothing, since any column may hold small ones."""
        return bool(cell) and not cell.isdecimal() and bool(self.matches(cell))


@functools.cache
def _imagenet_names() -> dict[str, str]:
    """ImageNet's class names by their WordNet ids, which name its folders."""
    from timm.data import ImageNetInfo

    imagenet = ImageNetInfo()
    return {name: imagenet.label_name_to_description(name) for name in imagenet.label_names()}


def source_classes(entries: Sequence[Entry], reporter: Reporter) -> list[str]:
    """The classes that a labelled set defines, in the model's order."""
    unlabelled = [str(entry.path) for entry in entries if entry.label in (None, UNLABELLED)]
    if unlabelled:
        raise InputError(
            "Every source image needs a class: put it in a folder named for the class, or give a list with "
            "labels (--label-column names their column, and NA or None is no label). "
            f"These have none: {some_of(unlabelled, 3)}."
        )
    if all(isinstance(entry.label, int) for entry in entries):
        classes = _classes_from_numbers(entries, reporter)
    else:
        classes = _classes_from_names(entries, reporter)

    require_class_count(len(classes))
    if len(classes) < 2:
        raise InputError(f"The source needs at least two classes; it has only '{classes[0]}'.")
    if _look_like_splits(classes):
        raise InputError(f"{some_of(classes)} look like splits, not classes: give the folder of one of them.")
    _warn_of_unlikely_classes(entries, classes, reporter)
    return classes


def _classes_from_names(entries: Sequence[Entry], reporter: Reporter) -> list[str]:
    """One spelling of each name, sorted. A list's `Mug` and `mug` are one class, spelt the commoner way."""
    counts = Counter(str(entry.label) for entry in entries)

    # Folders, an archive's own labels and single letters are taken as they are spelt.
    exact = {name for name in counts if len(name) == 1}
    for folder in {entry.place.parent for entry in entries}:
        exact.update(folder.parts)
    for entry in entries:
        if isinstance(entry.path, Member) and entry.listed_at is None:
            exact.add(str(entry.label))

    classes = exact & counts.keys()
    keys = set(map(class_key, classes))
    for name, _ in counts.most_common():
        if class_key(name) not in keys:
            keys.add(class_key(name))
            classes.add(name)
    merged = sorted(counts.keys() - classes)
    if merged:
        reporter.warn(
            f"Taken for other spellings of a class, not for classes of their own: {some_of(merged)}."
        )
    return sorted(classes)


def _classes_from_numbers(entries: Sequence[Entry], reporter: Reporter) -> list[str]:
    """The images' folders if there is one for each number, and otherwise the numbers themselves."""
    numbered = [(int(entry.label or 0), entry.place.parent.name) for entry in entries]
    count = max(number for number, _ in numbered) + 1
    if not 0 < count <= MAX_CLASSES:
        raise InputError(f"Labels must count classes from 0 to at most {MAX_CLASSES:,}, not to {count - 1}.")
    folders = sorted({folder for _, folder in numbered})
    if len(folders) != count:
        return [str(index) for index in range(count)]

    in_timms_order = sorted(folders, key=_natural_key)
    if all(in_timms_order[number] == folder for number, folder in numbered):
        return in_timms_order
    contradicted = sum(folders[number] != folder for number, folder in numbered)
    if contradicted:
        reporter.warn(
            f"The list's labels count the folder names in sorted order, which gives {contradicted:,} images "
            "a class other than their folder's."
        )
    return folders


def _natural_key(name: str) -> list[int | str]:
    """timm's order, in which `class2` comes before `class10` and case does not count."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name.lower())]


def _look_like_splits(classes: Sequence[str]) -> bool:
    """Whether all are names of splits, with "train" and some other among them."""
    splits = [splits_in(name) for name in classes]
    return all(splits) and len(set(splits)) > 1 and any("train" in mentioned for mentioned in splits)


def _warn_of_unlikely_classes(entries: Sequence[Entry], classes: Sequence[str], reporter: Reporter) -> None:
    """Any text can name a class, so a wrong column or a folder too high would train without complaint."""
    subfolders: dict[str, set[str]] = defaultdict(set)
    for entry in entries:
        if entry.listed_at is None:
            subfolders[str(entry.label)].add(entry.place.parent.name)
    shared = sorted(set.intersection(*subfolders.values())) if len(subfolders) > 1 else []
    if len(shared) > 1:
        reporter.warn(
            f"The classes are {some_of(classes, 3)}, and each has the folders {some_of(shared, 3)}. "
            "If those are the classes, give a folder further down."
        )

    known = set(classes)
    odd = [name for name in classes if name not in subfolders and _is_list_or_measurement(name, known)]
    if odd:
        reporter.warn(
            f"Each of these is taken for one class, not for several or a measurement: {some_of(odd, 3)}."
        )


def _is_list_or_measurement(name: str, classes: set[str]) -> bool:
    """Whether a label looks like `Edema|Mass`, `0,1,0` or `0.25`."""
    parts = re.split(r"[\s|,;]+", name)
    is_numeric = all(re.fullmatch(r"-?\d*\.?\d+", part) for part in parts)
    if len(parts) > 1:
        return is_numeric or classes.issuperset(parts)
    return is_numeric and "." in name


def label_indices(entries: Sequence[Entry], classes: Sequence[str], reporter: Reporter) -> list[int]:
    """Each entry's class index, or UNLABELLED. Names match by name, never by position."""
    finder = ClassFinder(classes)
    index_of: dict[str | int | None, int] = {None: UNLABELLED, UNLABELLED: UNLABELLED}
    unknown = []
    for entry in entries:
        label = entry.label
        if label is None or label in index_of:
            continue
        if isinstance(label, int):
            if not 0 <= label < len(classes):
                raise InputError(f"{entry.origin}: Label {label} is out of range: {_numbering(classes)}.")
            index_of[label] = label
        elif len(finder.matches(label)) == 1:
            index_of[label] = finder.matches(label)[0]
        else:
            index_of[label] = UNLABELLED
            unknown.append(label)
    indices = [index_of[entry.label] for entry in entries]

    if _indices_unlike_names(index_of, classes):
        reporter.say(f"The labels are numbers: {_numbering(classes)}.")
    doubt = doubt_of_order(index_of, classes)
    if doubt:
        reporter.warn(doubt)
    if unknown and max(indices) == UNLABELLED:
        hint = f" Its classes are numbers; {_HOW_TO_NAME}" if are_nameless(classes) else ""
        reporter.say(
            f"Taking the images as unlabelled: the model has no class named {some_of(unknown, 3)}.{hint}"
        )
    elif unknown:
        reporter.warn(f"Left out of the accuracy, because the model has no such class: {some_of(unknown)}.")
    return indices


def doubt_of_order(labels: Collection[str | int | None], classes: Sequence[str]) -> str | None:
    """A warning, if the classes are named by numbers and a label could be either a name or an index."""
    if not all(name.isdecimal() for name in classes):
        return None
    if are_nameless(classes):
        names = [label for label in labels if isinstance(label, str) and label.isdecimal()]
        may_be_sorted_as_text = len(classes) > 10
        may_count_from_one = str(len(classes)) in names
        if names and (may_be_sorted_as_text or may_count_from_one):
            return (
                "Classes that are called by numbers are taken for the head's rows, from 0. If the model was "
                f"trained on folders from 1, or with ImageFolder on more than ten, {_HOW_TO_NAME}"
            )
        return None
    indices = _indices_unlike_names(labels, classes)
    if indices:
        return (
            f"The labels are taken for rows, so {indices[0]} is the class '{classes[indices[0]]}'. If they "
            "are the classes' own names, give them in a CSV."
        )
    return None


def _indices_unlike_names(labels: Collection[str | int | None], classes: Sequence[str]) -> list[int]:
    """The labels that are indices, other than those of a class whose name is that same number."""
    return [
        label for label in labels if isinstance(label, int) and label >= 0 and classes[label] != str(label)
    ]


def _numbering(classes: Sequence[str]) -> str:
    return f"the classes are 0 to {len(classes) - 1}, in the order {some_of(classes, 3)}"
