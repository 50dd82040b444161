"""What the files of --classes and --class-shares mean: the classes to keep, their new names, their shares."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from torch import Tensor

from audoformer.data.class_rows import read_class_rows
from audoformer.data.classes import ClassFinder, require_class_count
from audoformer.data.entries import class_key
from audoformer.data.label_maps import ClassRow, name_the_indices, names_in_order
from audoformer.errors import InputError, naming, some_of

_LEAST_TOTAL_SHARE = 0.85  # rounded shares may add up to a little less than all


def read_class_names(file: str, classes: Sequence[str]) -> dict[str, str]:
    """The model's classes that --classes keeps, each with its new name."""
    with naming(f"--classes {file}"):
        rows = name_the_indices(read_class_rows(Path(file).expanduser(), classes), classes)
        by_index = _rows_by_class(rows, classes)
        _require_the_models_numbering(by_index, classes)
        names = {}
        for index, row in by_index.items():
            listed_name = classes[index] if row.name.isdecimal() else row.name
            names[classes[index]] = row.value or listed_name
        names = _with_one_spelling_each(names)
        if len(set(names.values())) < 2:
            raise InputError("it must leave at least two classes.")
    return names


def read_class_prompts(file: str) -> dict[str, str]:
    """For a vision-language model: the words that it is asked about, each with the name of its class."""
    with naming(f"--classes {file}"):
        names = {}
        first_lines: dict[str, int] = {}
        for row in read_class_rows(Path(file).expanduser(), classes=None):
            words = row.value if row.name.isdecimal() else row.name  # `0: glass` has an index first
            if not any(map(str.isalpha, words)):
                raise InputError(f"line {row.line}: the model needs a name in words.")
            key = class_key(words)
            if key in first_lines:
                raise InputError(f"line {row.line}: {words[:80]!r} is on line {first_lines[key]} already.")
            first_lines[key] = row.line
            names[words] = row.value or words
        names = _with_one_spelling_each(names)
        if len(set(names.values())) < 2:
            raise InputError("it must name at least two classes, one on each line.")
        require_class_count(len(names))
    return names


def read_class_list(file: Path) -> list[str]:
    """The names in a data set's own list of classes, by index. Empty if the file is no such list."""
    rows = read_class_rows(file, classes=None)
    if any(row.value for row in rows):
        names = names_in_order({row.name: row.value for row in rows})
    else:
        names = [row.name for row in rows]
    return names if len(set(names)) == len(names) else []


def read_shares(setting: str, classes: Sequence[str]) -> Tensor:
    """Each class's share. A file may give counts or percentages; a class that it leaves out has none."""
    if setting in ("auto", "equal"):
        return torch.full((len(classes),), 1 / len(classes))
    with naming(f"--class-shares {setting}"):
        file = Path(setting).expanduser()
        if not file.exists():
            raise InputError("it is not `auto`, `equal` or a file.")
        rows = _rows_by_class(read_class_rows(file, classes, has_shares=True), classes)
        amounts = [_amount(rows[index]) if index in rows else 0.0 for index in range(len(classes))]
        _require_no_dotted_thousands(rows.values())

        are_percentages = {
            row.value.endswith(("%", "\N{FULLWIDTH PERCENT SIGN}"))
            for index, row in rows.items()
            if amounts[index] > 0
        }
        if not are_percentages:
            raise InputError("it gives no class a share.")
        if len(are_percentages) > 1:
            raise InputError("it mixes percentages with plain numbers.")
        total = sum(amounts) / 100 if True in are_percentages else sum(amounts)
        if len(rows) < len(classes) and total < _LEAST_TOTAL_SHARE:
            raise InputError(f"its shares add up to {total:.0%}. List every class that occurs.")
    shares = torch.tensor(amounts, dtype=torch.float64)
    return (shares / shares.sum()).float()


def _amount(row: ClassRow) -> float:
    """A count, a fraction or a percentage, with a decimal point or a decimal comma."""
    text = re.sub(r"[\s%]", "", unicodedata.normalize("NFKC", row.value))
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        raise InputError(
            f"line {row.line}: {row.value} could be thousands or a decimal. Leave out the comma."
        )
    if not re.fullmatch(r"\+?(\d{1,15}[.,]?\d*|[.,]\d+)([eE][+-]?\d\d?)?", text):
        raise InputError(
            f"line {row.line}: expected `class: share`, a share of 0 or more, not {row.value[:80]!r}."
        )
    return float(text.replace(",", "."))


def _require_no_dotted_thousands(rows: Collection[ClassRow]) -> None:
    """Beside a count such as 500, `1.200` may be twelve hundred."""
    if not any(re.fullmatch(r"[1-9]\d\d", row.value) for row in rows):
        return
    for row in rows:
        if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", row.value):
            raise InputError(f"line {row.line}: {row.value} could be thousands or a decimal.")


def _rows_by_class(rows: list[ClassRow], classes: Sequence[str]) -> dict[int, ClassRow]:
    """Each row under the index of the one class that it names, in the file's order."""
    finder = ClassFinder(classes)
    by_index: dict[int, ClassRow] = {}
    for row in rows:
        matches = finder.matches_or_index(row.name)
        if not matches:
            hint = _hint_for(row.name, classes, is_first=not by_index)
            raise InputError(f"line {row.line}: the model has no class {row.name[:80]!r}.{hint}")
        if len(matches) > 1:
            choices = some_of([f"{index} for {classes[index]!r}" for index in matches])
            raise InputError(f"line {row.line}: {row.name!r} fits several classes. Write {choices}.")
        if matches[0] in by_index:
            raise InputError(f"line {row.line}: {row.name!r} is on line {by_index[matches[0]].line} already.")
        by_index[matches[0]] = row
    return by_index


def _hint_for(unknown: str, classes: Sequence[str], is_first: bool) -> str:
    key = class_key(unknown)
    similar = [repr(name) for name in classes if key and key in class_key(name)]
    if similar:
        return f" Did you mean {some_of(similar, 3)}?"
    return " Start a title or a remark with #." if is_first else ""


def _require_the_models_numbering(rows: dict[int, ClassRow], classes: Sequence[str]) -> None:
    """`index: name` lines that count from 1, or in another order, would give each class another's name."""
    finder = ClassFinder(classes)
    misnumbered = []
    for row in rows.values():
        is_by_index = not finder.matches(row.name)
        if not is_by_index or row.value.isdecimal():
            continue
        owners = finder.matches(row.value)  # the classes that have the new name now
        # Where the line is right, or merges two classes, the name's owner keeps it.
        owner_keeps_it = any(owner in rows and rows[owner].value in ("", row.value) for owner in owners)
        if owners and not owner_keeps_it:
            misnumbered.append((row, owners[0]))
    if 2 * len(misnumbered) > len(rows):
        row, owner = misnumbered[0]
        raise InputError(
            f"line {row.line}: the model's {row.value!r} is row {owner}, not {row.name}. "
            f"Leave out the numbers, or to rename a class write `{classes[int(row.name)]}: {row.value}`."
        )


def _with_one_spelling_each(names: dict[str, str]) -> dict[str, str]:
    """New names such as `Laptop` and `laptop` are one class, spelt as it was first."""
    spellings: dict[str, str] = {}
    return {old: spellings.setdefault(class_key(new), new) for old, new in names.items()}
