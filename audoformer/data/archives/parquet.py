"""Parquet files as Hugging Face writes them: an image in each row, and the class names in the schema."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from audoformer.data.archives import row_groups
from audoformer.data.archives.members import (
    MAX_MEMBER_BYTES,
    TOO_LARGE,
    Index,
    NamedMember,
    parts_of,
    require_image_count,
)
from audoformer.data.columns import IMAGE_HEADING, NO_LABELS, label_headings, named_column
from audoformer.data.entries import class_key, is_image_name
from audoformer.data.tables import Table, as_cell
from audoformer.errors import InputError, first_line, some_of

_BINARY_TYPES = ("binary", "large_binary", "binary_view")
_FLOAT_TYPES = ("halffloat", "float", "double")


@dataclass(eq=False, kw_only=True)
class ParquetMember(NamedMember):
    group: row_groups.RowGroup

    def sort_key(self) -> list[int]:
        return [self.position]

    def _content(self) -> bytes:
        return row_groups.read(self.archive, self.group, self.position - self.group.first_row)


def scan(archive: Path, label_column: str | None) -> Index:
    """List the images in a Parquet file, with its columns that may hold labels. No image is read."""
    with row_groups.opened(archive) as file:
        image_columns = _image_columns(file)
        if not image_columns:
            return Index()
        headed = [heading for heading in image_columns if IMAGE_HEADING.fullmatch(class_key(heading))]
        candidates = headed or list(image_columns)
        if len(candidates) > 1:
            raise InputError(
                f"several columns hold images ({some_of(candidates)}). Name one of them `image`."
            )
        heading = candidates[0]
        require_image_count(file.metadata.num_rows)
        if _has_only_paths(file, heading):
            return Index(lists_files=True)

        index = Index(table=_table(file, _possible_label_columns(file, label_column)))
        paths = _paths(file, heading)
        for group in _row_groups(archive, file, image_columns[heading]):
            problem = TOO_LARGE if group.size > MAX_MEMBER_BYTES * group.rows else ""
            for row in range(group.first_row, group.first_row + group.rows):
                index.add(ParquetMember(archive, _member_name(row, paths[row]), problem=problem, group=group))
        return index


def parquet_table(source: Path | bytes) -> Table:
    """A Parquet file that lists images by their paths."""
    try:
        with row_groups.opened(source) as file:
            require_image_count(file.metadata.num_rows)
            image_columns = _image_columns(file)
            table = _table(
                file, [heading for heading in file.schema_arrow.names if heading not in image_columns]
            )
            for heading in image_columns:
                if _has_only_paths(file, heading):
                    table.columns[heading] = _paths(file, heading)
            return table
    except InputError:
        raise
    except Exception as error:  # pyarrow raises many types for a damaged file
        raise InputError(f"it is not a whole Parquet file ({first_line(error)}).") from error


def _image_columns(file: Any) -> dict[str, str]:
    """The heading of each column of images, with the name of the stored column that has its bytes.

    Hugging Face's `image` is stored as two columns, `image.bytes` and `image.path`.
    """
    stored = _stored_columns(file)
    schema = file.schema_arrow
    nested = {heading: f"{heading}.bytes" for heading in schema.names if f"{heading}.bytes" in stored}
    return nested or {field.name: field.name for field in schema if str(field.type) in _BINARY_TYPES}


def _stored_columns(file: Any) -> list[str]:
    return [file.schema.column(position).path for position in range(file.metadata.num_columns)]


def _has_only_paths(file: Any, heading: str) -> bool:
    """Whether every image of a column has null bytes, as `Dataset.to_parquet()` leaves a local file's."""
    stored = _stored_columns(file)
    if f"{heading}.path" not in stored or file.metadata.num_rows == 0:
        return False
    if str(file.schema_arrow.field(heading).type.field("bytes").type) == "null":
        return True
    position = stored.index(f"{heading}.bytes")
    for number in range(file.num_row_groups):
        column = file.metadata.row_group(number).column(position)
        if column.statistics is None or column.statistics.null_count != column.num_values:
            return False
    return True


def _paths(file: Any, heading: str) -> list[str]:
    """The path that is stored with each image, or an empty one."""
    stored = f"{heading}.path"
    if stored not in _stored_columns(file):
        return [""] * file.metadata.num_rows
    paths = file.read([stored], use_threads=False).flatten().column(0).to_pylist()
    return [as_cell(path) for path in paths]


def _member_name(row: int, path: str) -> str:
    """`17-mug.jpg`. The row comes first, since paths are often missing or repeated."""
    parts = parts_of(path)
    if parts and is_image_name(parts[-1]):
        return f"{row}-{parts[-1]}"
    return f"{row}.jpg"


def _row_groups(archive: Path, file: Any, stored_column: str) -> list[row_groups.RowGroup]:
    changed_at = archive.stat().st_mtime_ns
    position = _stored_columns(file).index(stored_column)
    groups = []
    first_row = 0
    for number in range(file.num_row_groups):
        metadata = file.metadata.row_group(number)
        size = metadata.column(position).total_uncompressed_size
        groups.append(
            row_groups.RowGroup(changed_at, stored_column, number, first_row, metadata.num_rows, size)
        )
        first_row += metadata.num_rows
    return groups


def _possible_label_columns(file: Any, label_column: str | None) -> list[str]:
    """The columns that are worth reading beside the images. Embeddings and boxes are large, and no class."""
    if label_column == NO_LABELS:
        return []
    image_columns = _image_columns(file)
    types = {field.name: field.type for field in file.schema_arrow if field.name not in image_columns}
    if label_column is not None:
        named = named_column(types, label_column)
        return [] if named is None else [named]
    headed = label_headings(types)
    return [
        heading
        for heading, kind in types.items()
        if heading in headed or not (kind.num_fields > 0 or str(kind) in (*_FLOAT_TYPES, *_BINARY_TYPES))
    ]


def _table(file: Any, headings: list[str]) -> Table:
    """These columns as text, with the numbers of a `ClassLabel` column replaced by their names."""
    class_names = _class_names(file)
    columns = {}
    for heading in headings:
        values = file.read([heading], use_threads=False).column(0).to_pylist()
        if heading in class_names:
            columns[heading] = _as_names(values, class_names[heading], heading)
        else:
            columns[heading] = [as_cell(value) for value in values]
    return Table(columns, range(1, file.metadata.num_rows + 1), frozenset(class_names.keys() & headings))


def _class_names(file: Any) -> dict[str, Sequence[str]]:
    """The names of each `ClassLabel` column, by its heading."""
    metadata = file.schema_arrow.metadata or {}
    stated = json.loads(metadata.get(b"huggingface", "{}"))
    features = stated.get("info", {}).get("features") or {}
    return {
        heading: feature["names"]
        for heading, feature in features.items()
        if isinstance(feature, dict) and isinstance(feature.get("names"), list)
    }


def _as_names(numbers: list[int | None], names: Sequence[str], heading: str) -> list[str]:
    by_number: dict[int | None, str] = {None: "", -1: ""}
    by_number.update(enumerate(map(str, names)))
    for number in numbers:
        if number not in by_number:
            raise InputError(f"`{heading}` has {len(names):,} class names, and none for {number!r}.")
    return [by_number[number] for number in numbers]
