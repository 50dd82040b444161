"""Class names as training scripts keep them: a list, an `id2label` or a `class_to_idx`."""

import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import yaml

from audoformer.data.classes import are_nameless
from audoformer.errors import InputError

KEYS = (
    *("class_to_idx", "class_to_index", "idx_to_class", "id2label", "label2id", "class_indices"),
    *("class2idx", "idx2class", "label_to_idx", "idx_to_label", "label_map"),
    *("classes", "class_names", "label_names", "names", "labels", "categories"),
)
"""The keys that scripts keep their class names under."""

_PRINTED_LIST_OR_DICT = re.compile(r"""\s*(\[\s*['"]|\{)""")
_NULL_TAG = "tag:yaml.org,2002:null"
_NUMBER_TAGS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")


class ClassRow(NamedTuple):
    """One class in a file of classes or shares."""

    line: int
    name: str
    """The class, by name or by index."""
    value: str
    """Its new name or its share. It may be empty."""


class NestedValues(InputError):
    """A class has a list or a mapping for its value."""


def names_in_order(stored: Any) -> list[str]:
    """The names in a stored list or mapping, by index. Empty unless it names each index from 0 once.

    A mapping's own order is never used: JSON's `sort_keys` makes it 0, 1, 10, 2.
    """
    if isinstance(stored, Mapping):
        inverted = {index: name for name, index in stored.items() if isinstance(index, Integral)}
        by_index = {str(index): name for index, name in (inverted or stored).items()}
        stored = [by_index.get(str(index)) for index in range(len(stored))]
    if hasattr(stored, "tolist"):
        stored = stored.tolist()
    if isinstance(stored, list | tuple) and all(isinstance(name, str | int) for name in stored):
        return [str(name) for name in stored]
    return []


def label_map_rows(text: str, suffix: str, has_shares: bool) -> list[ClassRow]:
    """The rows of a JSON or YAML list or mapping, alone or under one of `KEYS`. Empty for any other file."""
    if suffix not in (".json", ".yaml", ".yml") and not _PRINTED_LIST_OR_DICT.match(text):
        return []
    try:
        # JSON and printed Python are YAML too. Nodes know their lines, keep a key that comes twice, and
        # leave `no` and `010` as they are spelt.
        node = yaml.compose(text.expandtabs(2), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError):  # `name: value` among bare names is not YAML
        return []

    pairs = _pairs_in(node)
    rows = []
    for key, value in pairs:
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode) or not isinstance(value, yaml.ScalarNode):
            raise NestedValues(f"line {line}: expected a class and at most one value.")
        rows.append(ClassRow(line, key.value, "" if value.tag == _NULL_TAG else value.value.strip()))

    # JSON's keys are always text: `{"0": "5"}` gives index 0 a name, and `{"0": 5}` gives a name its index.
    has_numbers = bool(pairs) and all(value.tag in _NUMBER_TAGS for _, value in pairs)
    if suffix == ".json" and has_numbers and not has_shares:
        return _require_order_of_values(rows)
    return rows


def _pairs_in(node: yaml.Node | None) -> list[tuple[yaml.Node, yaml.Node]]:
    """The keys and values of a mapping, or the items of a list with null values."""
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            if key.value in KEYS and isinstance(value, yaml.CollectionNode):
                node = value
                break
    if isinstance(node, yaml.MappingNode):
        return node.value
    if isinstance(node, yaml.SequenceNode):
        return [(item, yaml.ScalarNode(_NULL_TAG, "")) for item in node.value]
    return []


def apply_class_to_idx(rows: list[ClassRow]) -> list[ClassRow]:
    """Rows such as `dog: 0` give positions, not new names. They become the names alone, in that order."""
    with_values = [row for row in rows if row.value]
    has_only_numbers = all(re.fullmatch(r"-?\d+(\.0)?", row.value) for row in with_values)
    has_only_words = not any(re.fullmatch(r"(LABEL_)?\d+", row.name) for row in with_values)
    if with_values and has_only_numbers and has_only_words:
        return _require_order_of_values(rows)
    return rows


def _require_order_of_values(rows: list[ClassRow]) -> list[ClassRow]:
    ordered = _in_order_of_values(rows)
    if ordered is None:
        raise InputError(
            "its numbers must count the classes from 0, each once. To give classes numbers as their new "
            "names, use a CSV headed `class,new name`."
        )
    return ordered


def _in_order_of_values(rows: list[ClassRow]) -> list[ClassRow] | None:
    """The rows without their values and sorted by them, if those values count from 0."""
    by_number = {row.value.removesuffix(".0"): row._replace(value="") for row in rows}
    numbers = [str(index) for index in range(len(rows))]
    if by_number.keys() != set(numbers):
        return None
    return [by_number[number] for number in numbers]


def name_the_indices(rows: list[ClassRow], classes: Sequence[str]) -> list[ClassRow]:
    """If the rows give a name to every class of a nameless head, they become `index: name` rows."""
    if len(rows) != len(classes) or not are_nameless(classes):
        return rows
    indices = [str(index) for index in range(len(rows))]
    if {row.name for row in rows} not in (set(indices), set(classes)):
        rows = _in_order_of_values(rows) or rows

    names = [row.name for row in rows]
    # 0, 1, 10, 2 is the order of `ImageFolder`'s classes and of sorted keys. Any other order is a choice.
    is_sorted_as_text = names == sorted(indices)
    if any(row.value for row in rows):
        return sorted(rows, key=lambda row: int(row.name)) if is_sorted_as_text else rows
    only_reorders = set(names) in (set(indices), set(classes)) and not is_sorted_as_text
    if only_reorders:
        return rows
    _require_no_other_order(names)
    return [ClassRow(row.line, index, row.name) for index, row in zip(indices, rows, strict=True)]


def _require_no_other_order(names: list[str]) -> None:
    """`mug 2` may be a name, or a name and its index. Refuse the lines if the two give different orders."""
    for numbered_name in (r"(\d{1,9})[\s,]+.+", r".+?[\s,]+(\d{1,9})"):
        matches = [re.fullmatch(numbered_name, name) for name in names]
        numbers = [int(match[1]) for match in matches if match]
        could_be_indices = len(set(numbers)) == len(names) and max(numbers) <= len(names)
        is_in_order = numbers == sorted(numbers)
        is_sorted_as_folders = names == sorted(names) and numbers == sorted(numbers, key=str)
        if could_be_indices and not is_in_order and not is_sorted_as_folders:
            raise InputError("its numbers give another order than its lines. Write each as `row: name`.")
