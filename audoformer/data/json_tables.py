"""Read JSON as a table: JSON Lines, a list of records, any of pandas' layouts, or Label Studio's export."""

import json
import re
from collections.abc import Iterator
from typing import Any

from audoformer.data.entries import is_image_name
from audoformer.data.tables import INDEX, NOT_READ, Table
from audoformer.errors import InputError

Record = dict[str, Any]

_NOT_A_SPACE = re.compile(r"\S")


def json_table(text: str) -> Table:
    try:
        documents = list(_documents(text))
        if len(documents) == 1 and isinstance(documents[0], dict):
            rows = _rows_of_object(documents[0])
        elif len(documents) == 1:
            rows = documents[0]
        elif all(_is_list_of(dict, document) for document in documents):
            rows = [row for document in documents for row in document]
        else:
            rows = documents
        return Table.from_records([_as_record(row) for row in rows])
    except InputError:
        raise
    except (ValueError, RecursionError, TypeError, AttributeError) as error:
        raise InputError(f"it is not JSON with an object for each row: {error}.") from error


def _documents(text: str) -> Iterator[Any]:
    """One document, or one for each line of JSON Lines."""
    decoder = json.JSONDecoder()
    start = _NOT_A_SPACE.search(text)
    while start:
        document, end = decoder.raw_decode(text, start.start())
        yield document
        start = _NOT_A_SPACE.search(text, end)


def _rows_of_object(document: Record) -> list[Any]:
    """The rows of a file that is one JSON object. The names in quotes are pandas' values of `orient`."""
    match document:
        case {"images": list(), "annotations": list()}:
            raise InputError(NOT_READ.format("COCO's JSON"))
        case {"columns": list(headings), "data": list(rows)}:  # "split"
            records = [dict(zip(map(str, headings), row, strict=True)) for row in rows]
            return _with_index(dict(zip(document.get("index", range(len(rows))), records, strict=True)))

    keys, values = list(document), list(document.values())
    if _is_list_of(dict, values):
        if all(key.isdecimal() or is_image_name(key) for key in keys):  # "index"
            return _with_index(document)
        by_row: dict[str, Record] = {}  # "columns", which is the default
        for heading, column in document.items():
            for row, value in column.items():
                by_row.setdefault(row, {})[heading] = value
        return _with_index(by_row)
    if all(map(is_image_name, keys)):  # a label for each path
        return [{"path": path, "label": label} for path, label in document.items()]
    if _are_columns(values):
        return [dict(zip(keys, row, strict=True)) for row in zip(*values, strict=True)]

    is_one_record = any(isinstance(value, str) and is_image_name(value) for value in values)
    wrapped = [value for value in values if value and _is_list_of(dict, value)]
    if len(wrapped) == 1 and not is_one_record and not isinstance(document.get("data"), dict):
        return wrapped[0]  # "table", and any other list of records under one key
    return [document]


def _with_index(records: dict[Any, Record]) -> list[Record]:
    """The rows' keys become a first column, as in the CSV that pandas would write."""
    return [{INDEX: key, **record} for key, record in records.items()]


def _are_columns(values: list[Any]) -> bool:
    """Whether the values are lists of cells, all of one length."""
    if not _is_list_of(list, values) or len(set(map(len, values))) != 1:
        return False
    return not any(isinstance(cell, dict) for column in values for cell in column)


def _is_list_of(kind: type, values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(value, kind) for value in values)


def _as_record(row: Any) -> Record:
    match row:
        case {"data": dict(data), "annotations": list(annotations)}:
            return _label_studio_record(data, annotations)
        case list():
            return {f"column {position}": cell for position, cell in enumerate(row, start=1)}
        case str():
            return {"column 1": row}
    return {**row}


def _label_studio_record(data: Record, annotations: list[Record]) -> Record:
    """A task of Label Studio's full export: its files, and every class that was chosen for it."""
    chosen = set()
    for annotation in annotations:
        if annotation.get("was_cancelled"):
            continue
        for result in annotation.get("result", ()):
            value = result.get("value", {})
            chosen.update(value.get("choices", ()))
            chosen.update(branch[-1] for branch in value.get("taxonomy", ()))
    files = {key: cell for key, cell in data.items() if "." in str(cell)}
    return {**files, "label": sorted(chosen)}
