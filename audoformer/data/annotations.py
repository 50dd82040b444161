"""What labelling tools and data set sites write in place of a plain table of paths and classes."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

from audoformer.data.classes import ClassFinder
from audoformer.data.tables import Line
from audoformer.errors import InputError

JSON = (".json", ".jsonl", ".ndjson")
BESIDE_IMAGES = ("metadata.csv", "metadata.jsonl", "metadata.parquet", "_classes.csv")
"""Hugging Face's and Roboflow's names for the file that labels a folder."""
_FLAG = re.compile(r"([01]([.,]0+)?(e\+0+)?|true|false)?", re.IGNORECASE)
_ON = ("1", "t", "T")
_ONE_CLASS = "AudoFormer gives an image one class."


def json_lines(text: str) -> Iterator[Line]:
    """As a table with a heading. A record's number stands for its line."""
    records: list[Any] = []
    decoder, end = json.JSONDecoder(), 0
    try:
        while start := re.compile(r"\S").search(text, end):  # one document, or one on each line
            document, end = decoder.raw_decode(text, start.start())
            records += document if isinstance(document, list) else [document]
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"it is not JSON: {error}.") from error
    if len(records) == 1 and isinstance(records[0], dict) and all("." in key for key in records[0]):
        records = [{"path": path, "label": label} for path, label in records[0].items()]
    if not all(isinstance(record, dict) for record in records):
        raise InputError("expected a JSON object for each image, with its `file_name` and `label`.")
    records = list(map(_flat_task, records))
    heading = list(dict.fromkeys(key for record in records for key in record))
    yield 0, heading
    for number, record in enumerate(records, start=1):
        values = (record.get(key) for key in heading)
        yield number, [v if isinstance(v, str) else "" if v is None else json.dumps(v) for v in values]


def _flat_task(record: dict[str, Any]) -> dict[str, Any]:
    """Label Studio's full export nests the image, and the choices of each who labelled it."""
    match record:
        case {"data": dict(data), "annotations": list(annotations)}:
            results = (one.get("result", ()) for one in annotations if not one.get("was_cancelled"))
            values = [part.get("value", {}) for result in results for part in result]
            choices = {choice for value in values for choice in value.get("choices", ())}
            choices |= {branch[-1] for value in values for branch in value.get("taxonomy", ())}
            images = {key: value for key, value in data.items() if "." in str(value)}
            return images | {"label": sorted(choices)}
    return record


def single_label(cell: str) -> str:
    """From a list of one, as a tool that allows several writes it."""
    if not re.fullmatch(r'\[(\s*(".*"|\'.*\'|\d[\d, ]*)\s*)?\]|\{"choices":.*\}', cell):
        return cell
    labels = re.findall(r"""\s*("[^"]*"|'[^']*'|\d+),?""", cell[cell.find("[") :])
    if len(labels) > 1:
        raise InputError(f"an image has several labels, {cell[:80]}, and {_ONE_CLASS}")
    return "".join(str(json.loads(label)) if label[0] == '"' else label.strip("'") for label in labels)


def one_hot_labels(
    columns: Mapping[str | int, list[str]],
    unexplained: Sequence[str | int],
    finder: ClassFinder,
    doubtful: bool,
) -> list[str]:
    """From a column of 0 and 1 for each class, as Roboflow and Kaggle have; empty if there are none.

    Where that reading is `doubtful`, it must give every image exactly one class.
    """
    flags = {
        title: cells
        for title, cells in columns.items()
        if isinstance(title, str) and any(cells) and all(map(_FLAG.fullmatch, set(cells)))
    }
    if not flags.keys() >= set(unexplained) or {"id", "index"} & flags.keys():
        flags = {title: cells for title, cells in flags.items() if finder.matches(title)}
    if len(flags) < 2:
        return []
    rows = zip(*flags.values(), strict=True)
    chosen = [[title for title, cell in zip(flags, row, strict=True) if cell[:1] in _ON] for row in rows]
    if doubtful and any(len(names) != 1 for names in chosen):
        return []
    if several := next((names for names in chosen if len(names) > 1), None):
        raise InputError(f"an image is both `{several[0]}` and `{several[1]}`, and {_ONE_CLASS}")
    return ["" if names == ["Unlabeled"] else "".join(names) for names in chosen]


def local_names(path: str) -> list[str]:
    """What an image that a tool knows by an address may be called on the disk. Nothing is downloaded."""
    if upload := re.search(r"/data/upload/(?:\d+/)?((?:[0-9a-f]{8}-)?(.+))", path):  # Label Studio's
        return list(map(unquote, upload.groups()))
    if "/data/local-files/?d=" in path:
        return [unquote(path.partition("?d=")[2])]
    return [unquote(urlsplit(path).path)] if re.match(r"\w+://\w", path) else [path]
