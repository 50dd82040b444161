"""Choose a table's column of images and its column of labels. In doubt, --label-column must say."""

import re
import shlex
from collections.abc import Collection
from typing import NamedTuple

import yaml

from audoformer.data.classes import ClassFinder
from audoformer.data.entries import class_key, is_image_name
from audoformer.data.tables import INDEX, Table
from audoformer.errors import InputError, some_of

NO_LABELS = "none"
"""As --label-column, it leaves a table's images unlabelled."""
NUMBER = re.compile(r"-?\d{1,15}([.,]\d+)?([eE][+-]0?\d)?")
CLS_FILES = ".cls"
"""The heading of the column that holds the text of WebDataset's `KEY.cls` files."""

# Headings are matched as `class_key` spells them: in lower case, and without spaces or underscores.
IMAGE_HEADING = re.compile(r"(image|img|file|path|photo)(id|name|path)?|name")
ID_HEADING = re.compile(rf"{IMAGE_HEADING.pattern}|\w*id(code)?")
REMARK_HEADING = re.compile(r"id|index|idx|imageid|no|#|unnamed:0|(note|comment|remark|description)s?")
"""Row numbers and free text, which never hold a class or a share."""
_SPLIT_HEADING = re.compile(r"(data)?(split|set)|subset|partition|usage|k?fold|is(train|val|valid|test)")
_TRUTH_HEADING = re.compile(
    r"(true|(ground)?truth|gt|correct(ed)?|actual|gold|verified|human|manual)(label|class)?"
)
_PREDICTION_HEADING = re.compile(r".*(pred|output).*|(guide|combined)label|top\d+")
_LABEL_HEADING_IF_ALONE = re.compile(r"level|grade|diagnosis|stage|severity|column\d+")
_LABEL_HEADINGS = (  # in the order of preference
    *(CLS_FILES, "label", "labels", "class", "classname", "labelname", "category", "target", "choice"),
    *("labelid", "classid", "categoryid", "classidx", "classindex", "y", "groundtruth", "gt", "truelabel"),
)

_ZERO_OR_ONE = re.compile(r"([01]([.,]0+)?(e\+0+)?|true|false)?", re.IGNORECASE)
_LIST_OF_LABELS = re.compile(r"""(?:\{"choices":\s*)?(\[\s*(["'\d].*)?\])\}?""")
_ROBOFLOW_NO_LABEL = "Unlabeled"


class NoSuchColumn(InputError):
    """The table lacks the column that --label-column names."""


class LabelColumn(NamedTuple):
    heading: str
    """Empty if no single column holds the labels."""
    cells: list[str]
    """A label for each row, or an empty cell."""


def image_column(table: Table) -> str:
    """The heading of the column that names the images, by path or else by an id such as `10_left`."""
    of_paths = _path_columns(table)
    headed = [heading for heading in table.columns if IMAGE_HEADING.fullmatch(class_key(heading))]
    of_ids = [heading for heading in table.columns if ID_HEADING.fullmatch(class_key(heading))]
    candidates = [heading for heading in headed if heading in of_paths] or of_paths or headed or of_ids
    if not candidates:
        raise InputError("it has no column of image paths.")
    # Another column of paths may hold masks or thumbnails. It wins only if it has the same image in full.
    first_path = table.columns[candidates[0]][0]
    in_full = [heading for heading in of_paths if table.columns[heading][0].endswith(f"/{first_path}")]
    return (in_full or candidates)[0]


def _path_columns(table: Table) -> list[str]:
    return [heading for heading, cells in table.columns.items() if cells and is_image_name(cells[0])]


def read_labels(table: Table, finder: ClassFinder, label_column: str | None, asked_for: bool) -> LabelColumn:
    """The labels of a table's rows, from the column that --label-column names or else from the obvious one.

    `finder` knows the model's classes. `asked_for` is False for a table that merely came with the images,
    whose only column of words may well be a caption.
    """
    table = table.without([INDEX, *_path_columns(table)])
    if label_column is not None:
        heading = named_column(table.columns, label_column)
    else:
        from_one_hot = _one_hot_labels(table, finder)
        if from_one_hot:
            return LabelColumn("", from_one_hot)
        heading = _obvious_column(table, finder, asked_for)

    if heading is None:
        return LabelColumn("", [""] * len(table))
    cells = table.columns[heading]
    if heading in table.class_name_columns:
        return LabelColumn(heading, cells)
    unwrapped = {cell: _unwrapped(cell) for cell in dict.fromkeys(cells)}
    return LabelColumn(heading, [unwrapped[cell] for cell in cells])


def named_column(headings: Collection[str], name: str) -> str | None:
    """The heading that --label-column names. None for `none`, and for a table that has only paths."""
    if name in headings:
        return name
    keys = {class_key(name), class_key(f"column {name}"), class_key(f".{name}")}
    found = [heading for heading in headings if class_key(heading) in keys]
    if len(found) == 1:
        return found[0]
    if name == NO_LABELS or not headings:
        return None
    raise NoSuchColumn(f"--label-column must be one of {_quoted(headings)}, not `{name}`.")


def label_headings(headings: Collection[str]) -> list[str]:
    """The headings that announce labels, such as `label` and `class_id`, with the likeliest first."""
    keys = {heading: class_key(heading) for heading in headings}
    wanted = list(_LABEL_HEADINGS)
    if "x" in keys.values():
        wanted.remove("y")  # beside `x` it is a coordinate
    return [heading for key in wanted for heading in headings if keys[heading] == key]


def _obvious_column(table: Table, finder: ClassFinder, asked_for: bool) -> str | None:
    """The heading of the one column that plainly holds the class. None if no column could."""
    columns = table.columns
    headed = label_headings(columns)
    with_class_names = [
        heading for heading in _not_predicted(table) if finder.names_most_of(columns[heading])
    ]
    stated = [heading for heading in columns if heading in table.class_name_columns]
    possible = _possible_columns(table)

    if headed:
        candidates = [_names_before_numbers(table, headed, with_class_names, finder)]
    else:
        candidates = with_class_names or stated or possible
    if not candidates:
        return None
    chosen = candidates[0]

    conflicting = []
    for heading in possible:
        is_repeat = heading.startswith(f"{chosen}.")
        is_rival = heading in with_class_names or is_repeat or _TRUTH_HEADING.fullmatch(class_key(heading))
        if is_rival and heading not in candidates and not _agree(columns[heading], columns[chosen]):
            conflicting.append(heading)
    if len(candidates) > 1 or conflicting:
        raise _in_doubt(candidates + conflicting)

    if headed or with_class_names or stated or _LABEL_HEADING_IF_ALONE.fullmatch(class_key(chosen)):
        return chosen
    first_cell = next(cell for cell in columns[chosen] if cell)
    if asked_for and not NUMBER.fullmatch(first_cell):
        return chosen
    raise _in_doubt([chosen])


def _possible_columns(table: Table) -> list[str]:
    """The columns that could hold a class: all but the empty ones, row numbers, remarks and splits."""
    possible = []
    for heading, cells in table.columns.items():
        key = class_key(heading)
        if any(cells) and not REMARK_HEADING.fullmatch(key) and not _SPLIT_HEADING.fullmatch(key):
            possible.append(heading)
    return possible


def _not_predicted(table: Table) -> list[str]:
    return [heading for heading in table.columns if not _PREDICTION_HEADING.fullmatch(class_key(heading))]


def _names_before_numbers(
    table: Table, headed: list[str], with_class_names: list[str], finder: ClassFinder
) -> str:
    """The first of the `headed` columns, unless another gives the same labels by name.

    Numbers may count the classes in another order than the model does, and names cannot.
    """
    for heading in headed:
        if heading in with_class_names:
            return heading
    codes = table.columns[headed[0]]
    # Beside numbers, names are better even if the model has only a few of them.
    are_numbers = NUMBER.fullmatch(next((code for code in codes if code), ""))
    others = with_class_names + _not_predicted(table) if are_numbers else with_class_names
    for heading in others:
        cells = table.columns[heading]
        if finder.names_any_of(cells) and _agree(cells, codes):
            return heading
    return headed[0]


def _agree(one: list[str], other: list[str]) -> bool:
    """Whether two columns are the same, or one spells out the other's codes."""
    pairs = {(class_key(left), class_key(right)) for left, right in set(zip(one, other, strict=True))}
    pairs.discard(("", ""))
    if all(left == right for left, right in pairs):
        return True
    lefts = {left for left, _ in pairs}
    rights = {right for _, right in pairs}
    is_one_to_one = len(pairs) == len(lefts) == len(rights)
    return is_one_to_one and lefts.isdisjoint(rights)


def _in_doubt(headings: list[str]) -> InputError:
    example = shlex.quote(headings[0].removeprefix("column "))
    return InputError(
        f"{_quoted(headings)} may or may not hold the class. Name the class's column, as in "
        f"`--label-column {example}`, or give `--label-column {NO_LABELS}`."
    )


def _one_hot_labels(table: Table, finder: ClassFinder) -> list[str]:
    """The labels of a table that has a column of 0 and 1 for each class. Empty for any other table."""
    possible = _possible_columns(table)
    classes = [
        heading
        for heading in possible
        if not heading.startswith("column ") and all(map(_ZERO_OR_ONE.fullmatch, set(table.columns[heading])))
    ]
    if len(classes) < len(possible):  # among other columns, only the model's classes count
        classes = [heading for heading in classes if finder.matches(heading)]
    if len(classes) < 2:
        return []

    marked: list[list[str]] = [[] for _ in range(len(table))]
    for name in classes:
        for row, cell in enumerate(table.columns[name]):
            if cell.startswith(("1", "t", "T")):
                marked[row].append(name)
    if label_headings(table.columns) and any(len(names) != 1 for names in marked):
        return []  # they are attributes beside the label
    return ["" if names == [_ROBOFLOW_NO_LABEL] else _only_label(names) for names in marked]


def _unwrapped(cell: str) -> str:
    """`mug` from `["mug"]`, which is how a tool that allows several labels writes one."""
    match = _LIST_OF_LABELS.fullmatch(cell)
    if match is None:
        return cell
    try:
        labels = yaml.load(match[1], yaml.BaseLoader)  # JSON's lists and Python's are both YAML
    except yaml.YAMLError:
        return cell
    return _only_label([str(label) for label in labels])


def _only_label(labels: list[str]) -> str:
    if len(labels) > 1:
        raise InputError(f"an image has several labels ({_quoted(labels)}), and can have only one.")
    return labels[0] if labels else ""


def _quoted(names: Collection[str]) -> str:
    return some_of([f"`{name}`" for name in names])
