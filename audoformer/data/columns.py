"""Which of a table's columns names the image, and which its class."""

import re

from audoformer.data import annotations
from audoformer.data.classes import ClassFinder
from audoformer.data.entries import class_key, is_image_name
from audoformer.data.tables import REMARK, ROW_NUMBER_HEADINGS, Line
from audoformer.errors import InputError, some_of

NUMBER = re.compile(r"-?\d{1,15}([.,]\d+)?([eE][+-]0?\d)?")
# As `class_key` spells them, and in the order of preference.
_ID_HEADINGS = (r"(image|img|file|path|photo)(id|name|path)?|name", r"\w*id(code)?")
_LABEL_HEADINGS = (
    *("label", "labels", "class", "classname", "labelname", "category", "target", "choice"),
    *("labelid", "classid", "categoryid", "classidx", "classindex", "y"),
    *("groundtruth", "gt", "truelabel"),
)
_TRUTH = re.compile(r"(true|(ground)?truth|gt|correct(ed)?|actual|gold|verified|human|manual)(label|class)?")
_GRADE_HEADINGS = ("level", "grade", "diagnosis", "stage", "severity")
_SPLIT = re.compile(r"(data)?(split|set)|subset|partition|usage|k?fold|is(train|val|valid|test)")


def image_columns(lines: list[Line]) -> tuple[int, list[int]]:
    """The first row of data, and the columns that name images. The first of those is the one to read."""
    for start, (_, cells) in enumerate(lines):
        if images := [at for at, cell in enumerate(cells) if is_image_name(cell)]:
            titles = lines[start - 1][1] if start else []
            headed = [
                at for at, title in enumerate(titles) if re.fullmatch(_ID_HEADINGS[0], class_key(title))
            ]
            # The others may be a mask's or a thumbnail's, unless they are the same image's in full.
            names = tuple(cells[at] for at in [at for at in images if at in headed] or images)
            ranks = {at: (cells[at].endswith(names), bool(re.search(r"[/\\]", cells[at]))) for at in images}
            return start, sorted(images, key=ranks.__getitem__, reverse=True)
    for start, (_, cells) in enumerate(lines[:-1][:10], start=1):
        for pattern in _ID_HEADINGS:
            if ids := [at for at, cell in enumerate(cells) if re.fullmatch(pattern, class_key(cell))]:
                return start, ids[:1]
    raise InputError("it has no column of image paths.")


def label_column(columns: dict[str | int, list[str]], finder: ClassFinder, asked_for: bool) -> list[str]:
    """`columns` go by their headings or, without one, by their places."""
    keys = {title: class_key(title) if isinstance(title, str) else "" for title in columns}
    columns = {
        title: cells
        for title, cells in columns.items()
        if not _SPLIT.fullmatch(keys[title]) or finder.names_most_of(cells)
    }
    headings = [key for key in _LABEL_HEADINGS if key != "y" or "x" not in keys.values()]  # or it is a place
    headed = [title for key in headings for title in columns if keys[title] == key]
    others = [title for title in columns if keys[title] not in ROW_NUMBER_HEADINGS and any(columns[title])]
    others = [title for title in others if not REMARK.fullmatch(keys[title])]
    if flagged := annotations.one_hot_labels(columns, others, finder, doubtful=bool(headed)):
        return flagged
    # Names cannot be counted in the wrong order, so they win over numbers.
    named = [t for t in headed + others if "pred" not in keys[t] and finder.names_most_of(columns[t])]
    if headed:
        named = [t for t in named if t in headed or _is_one_to_one(columns[t], columns[headed[0]])]
    filled = [title for title in others if columns[title][0]] or others
    chosen = (named or headed)[:1] if headed else named or filled
    if len(chosen) > 1:
        titles = some_of([f"`{title}`" if keys[title] else f"column {int(title) + 1}" for title in chosen])
        raise InputError(f"several columns could be the class ({titles}): head the right one `label`.")
    for title in chosen:
        for rival in others:
            if _TRUTH.fullmatch(keys[rival]) and not _say_the_same(columns[rival], columns[title]):
                raise InputError(f"`{title}` and `{rival}` give different classes: keep only the true one.")
        numbers = bool(NUMBER.fullmatch(next(filter(None, columns[title]), "")))
        doubtful = keys[title] and (numbers or not asked_for)
        if doubtful and not (headed or named or keys[title] in _GRADE_HEADINGS):
            raise InputError(
                f"the {'numbers' if numbers else 'values'} under `{title}` may or may not be classes: "
                "head the column `label`, or remove it."
            )
        return list(map(annotations.single_label, columns[title]))
    return []


def _is_one_to_one(names: list[str], labels: list[str]) -> bool:
    """Whether the names spell out the labels, and so are no second opinion on the images."""
    return len(set(zip(names, labels, strict=True))) == len(set(names)) == len(set(labels))


def _say_the_same(one: list[str], other: list[str]) -> bool:
    one, other = list(map(class_key, one)), list(map(class_key, other))
    return one == other or (_is_one_to_one(one, other) and set(one).isdisjoint(other))
