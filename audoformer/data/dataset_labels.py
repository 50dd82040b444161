"""What the labels of a `Dataset`'s items mean. Each dataset numbers its classes in its own way."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from audoformer.data.classes import ClassFinder, is_gap
from audoformer.data.entries import Entry
from audoformer.data.label_maps import names_in_order
from audoformer.errors import InputError, some_of
from audoformer.reporting import Reporter

LABEL_KEYS = ("label", "labels", "target")
Label = str | int | None
ClassNames = dict[int, list[str]]
"""The names that a dataset gives each number. There are several where it merges classes."""


def plain_label(label: Any) -> Label:
    """An item's label as a name or a number. It may come in an array of one, or as a one-hot row."""
    if hasattr(label, "tolist"):
        label = label.tolist()
    if isinstance(label, list | tuple):
        if len(label) == 1:
            return plain_label(label[0])
        is_one_hot = label.count(1) == 1 and label.count(0) == len(label) - 1
        if is_one_hot:
            return label.index(1)
    if label is None or isinstance(label, str):
        return label
    if isinstance(label, float) and math.isnan(label):
        return None
    if isinstance(label, int | float) and float(label).is_integer():
        return int(label)
    raise InputError(f"its label must be a class's name or number, not {str(label)[:80]}.")


def dataset_entries(
    dataset: Any, labels: Sequence[Label], classes: Sequence[str] | None, key: str | None, reporter: Reporter
) -> list[Entry]:
    """An entry for each of the items' `labels`, by name where the dataset has names.

    `classes` are the model's, and None for a source. `key` is --label-column.
    """
    # A `ConcatDataset` joins parts that may each number their classes differently.
    parts: dict[int, Any] = {}
    items_of_part: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for index in range(len(labels)):
        part, position = _innermost(dataset, index)
        parts[id(part)] = part
        items_of_part[id(part)].append((index, position))

    meant = list(labels)
    for part_id, items in items_of_part.items():
        by_position = {position: labels[index] for index, position in items}
        meanings = _meanings_in_part(parts[part_id], by_position, classes, key, reporter)
        for index, position in items:
            meant[index] = meanings[position]
    return [Entry(Path(str(index)), label) for index, label in enumerate(meant)]


def _innermost(dataset: Any, index: int) -> tuple[Any, int]:
    """The dataset that an item comes from, and its position there."""
    if hasattr(dataset, "classes"):  # a wrapper may have names of its own
        return dataset, index
    if isinstance(dataset, Subset):
        return _innermost(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, ConcatDataset):
        part = bisect_right(dataset.cumulative_sizes, index)
        start = dataset.cumulative_sizes[part - 1] if part > 0 else 0
        return _innermost(dataset.datasets[part], index - start)
    return dataset, index


def _meanings_in_part(
    dataset: Any, labels: dict[int, Label], classes: Sequence[str] | None, key: str | None, reporter: Reporter
) -> dict[int, Label]:
    """The labels by position, with names for numbers, and None for text such as `NA`."""
    names = _class_names(dataset, key)
    own_names = [name for merged in names.values() for name in merged]
    finder = ClassFinder([*(classes or ()), *own_names])

    meanings = dict(labels)
    numbers = {}
    for position, label in labels.items():
        if isinstance(label, str) and is_gap(label) and not finder.matches(label):
            meanings[position] = None
        elif isinstance(label, int) and label >= 0:
            numbers[position] = label
    if names and numbers:
        for position, number in _numbers_of_named_classes(dataset, numbers, names, classes, reporter).items():
            meanings[position] = _name_of_item(dataset, position, names[number])
    return meanings


def _class_names(dataset: Any, key: str | None) -> ClassNames:
    """The names of each number, as torchvision, Hugging Face and timm keep them."""
    listed = getattr(dataset, "classes", None)
    features = getattr(dataset, "features", None)
    if isinstance(features, Mapping):
        keys = [key] if key else LABEL_KEYS
        feature = next((features[name] for name in keys if name in features), None)
        listed = getattr(feature, "names", listed)
    class_to_idx = getattr(_reader_of(dataset), "class_to_idx", None) or {}
    target_types = list(getattr(dataset, "_target_types", ()))
    if target_types[:1] == ["binary-category"]:  # torchvision's OxfordIIITPet
        listed = dataset.bin_classes
        class_to_idx = {}

    if isinstance(listed, Mapping):
        listed = names_in_order(listed)
    if not isinstance(listed, Iterable):
        listed = ()
    # torchvision's ImageNet has a tuple of synonyms for each class.
    names = [", ".join(name) if isinstance(name, tuple) else str(name) for name in listed]

    # `class_to_idx` is what numbers the items, unless `classes` was given other names afterwards.
    numbered = set(map(str, class_to_idx))
    was_renamed = not (numbered <= set(names) or numbered >= set(names))
    if not numbered or was_renamed:
        return {number: [name] for number, name in enumerate(names)}
    by_number: ClassNames = {}
    for name, number in class_to_idx.items():
        by_number.setdefault(int(number), []).append(str(name))
    return by_number


def _reader_of(dataset: Any) -> Any:
    """timm's datasets keep their samples and classes in a `reader`."""
    return getattr(dataset, "reader", dataset)


def _numbers_of_named_classes(
    dataset: Any,
    numbers: dict[int, int],
    names: ClassNames,
    classes: Sequence[str] | None,
    reporter: Reporter,
) -> dict[int, int]:
    """For each item's position, its key in `names`. Empty if the names are of another target."""
    first_names = [merged[0] for merged in names.values()]
    stored = _stored_labels(dataset, numbers)
    if stored is None:
        count = max(numbers.values()) + 1
        uses_only_the_first = len(set(numbers.values())) == count and count < len(names)
        if uses_only_the_first and not hasattr(dataset, "features"):  # `features` describe that very column
            doubt = (
                f"The dataset lists {len(names):,} classes ({some_of(first_names, 3)}), but its items' "
                f"labels go only up to {count - 1}. They may be its first classes, or another target. "
                "Give the items their names."
            )
            if classes is None:
                raise InputError(doubt)
            reporter.warn(doubt)
    elif stored != numbers and names.keys() >= set(stored.values()):
        pairs = {(stored[position], number) for position, number in numbers.items()}
        is_renumbering = len(pairs) == len(set(stored.values())) == len(set(numbers.values()))
        if is_renumbering and getattr(dataset, "target_transform", None):
            return stored
        model_has_the_names = any(map(ClassFinder(classes or ()).matches, first_names))
        if not is_renumbering and not model_has_the_names:
            return {}
        position = next(position for position in numbers if stored[position] != numbers[position])
        raise InputError(
            f"Item {position} of the dataset has the label {numbers[position]}, but the dataset stores it as "
            f"{stored[position]}, '{names[stored[position]][0]}'. "
            "Give the items their classes' names as labels."
        )

    unnamed = sorted(set(numbers.values()) - names.keys())
    if unnamed:
        raise InputError(
            f"The dataset's classes ({some_of(first_names, 3)}) have no number {unnamed[0]}, "
            "which its items have."
        )
    return numbers


def _stored_labels(dataset: Any, positions: Iterable[int]) -> dict[int, int] | None:
    """The labels at these positions as the dataset stores them, before any transform."""
    # `samples` come first, since scripts that filter them forget `targets`.
    for attribute in ("samples", "targets", "_labels"):
        column: Any = getattr(_reader_of(dataset), attribute, None)
        if not hasattr(column, "__len__") or len(column) != len(dataset):
            continue
        if hasattr(column, "tolist"):
            column = column.tolist()
        stored = {}
        for position in positions:
            value = column[position]
            stored[position] = value[-1] if isinstance(value, tuple) else value  # a sample is (path, label)
        if all(isinstance(label, Integral) for label in stored.values()):
            return stored
    return None


def _name_of_item(dataset: Any, position: int, names: list[str]) -> str:
    """Where several classes share a number, the image's folder tells which it has."""
    samples = getattr(dataset, "samples", None)
    if len(names) > 1 and samples:
        folders = Path(str(samples[position][0])).parts
        for name in names:
            if name in folders:
                return name
    return names[0]
