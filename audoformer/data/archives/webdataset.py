"""WebDataset's samples: the files of a tar that share a key, which is their name before the first dot.

`0.jpg`, `0.seg.png` and `0.cls` are one sample, whose fields are `.jpg`, `.seg.png` and `.cls`.
"""

import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from audoformer.data.archives.members import Index, NamedMember
from audoformer.data.columns import CLS_FILES, NO_LABELS, label_headings
from audoformer.data.tables import Table, as_cell
from audoformer.errors import some_of

_LABEL_SUFFIXES = (CLS_FILES, ".json")
_LONGEST_CELL = 1000  # no label is longer, and a JSON file may hold a whole outline or embedding
_MASK_WORDS = "seg|segmentation|masks?|depth|normals?|labels?|gt|target|output|annotation|thumb|thumbnail"
_MASK_FIELD = re.compile(rf"\.(\w+_)?({_MASK_WORDS})(_\w+|\d+)?\.\w+")
_WORD_FIELD = re.compile(r"\.[a-z][a-z_]*\d?\.\w+")
_MAIN_IMAGE_FIELD = re.compile(r"(\.(image|img|input|rgb|colou?r|photo))?\.\w+")
_JPEG_FIELD = re.compile(r".*\.jpe?g")


@dataclass
class _Sample:
    images: list[NamedMember] = field(default_factory=list)
    other_files: list[NamedMember] = field(default_factory=list)


def read_samples(
    index: Index, other_files: list[NamedMember], label_column: str | None, is_truncated: bool
) -> None:
    """Set the samples' masks aside, and fill the index's table from their label files.

    If the tar `is_truncated`, its last sample may have lost its label, and is then reported as a bad image.
    """
    records: dict[str, dict[str, str]] = {}  # by the name of a sample's image
    ambiguous = []
    for key, sample in _samples(index.images, other_files):
        main_images = _main_images(key, sample)
        if len(main_images) > 1:
            ambiguous.append(main_images)
        record = _record_of(key, sample, label_column, index)
        for image in main_images:
            records[image.name] = record
    if ambiguous:
        names = some_of([image.name for image in ambiguous[0]], 3)
        index.warnings.append(f"some samples have several images, and each counts, as {names} do")

    index.masks = [image for image in index.images if image.name not in records]
    index.images = [image for image in index.images if image.name in records]
    table = Table.from_records([records[image.name] for image in index.images])
    cls_columns = [heading for heading in table.columns if heading.endswith(CLS_FILES)]
    if label_column is None and not cls_columns and not label_headings(table.columns):
        return  # the JSON files hold only captions and the like
    if label_column is None and len(cls_columns) == 1:  # `.output.cls` is as good as `.cls`
        table.columns[CLS_FILES] = table.columns.pop(cls_columns[0])

    if is_truncated and table.columns and not records[index.images[-1].name]:
        index.lost.append(replace(index.images.pop(), problem="the archive ends before its label"))
        table = table.take(range(len(index.images)))
    index.table = table


def _samples(images: list[NamedMember], other_files: list[NamedMember]) -> list[tuple[str, _Sample]]:
    """The samples that have an image, each with its key."""
    by_key: dict[str, _Sample] = defaultdict(_Sample)
    for image in images:
        by_key[_key(image)].images.append(image)
    for file in other_files:
        if _key(file) in by_key:
            by_key[_key(file)].other_files.append(file)

    # A word that follows the key in most samples, as in `0.sketch.png` and `1.sketch.png`, names a field.
    # One that does not, as in `my.cat.png`, is only a part of a file's name.
    counts = Counter(_field(key, image) for key, sample in by_key.items() for image in sample.images)
    half = max(len(by_key) / 2, 1)
    common_fields = {name for name, count in counts.items() if count > half and _WORD_FIELD.fullmatch(name)}

    samples = []
    for key, sample in by_key.items():
        if _is_one_sample(key, sample, common_fields):
            samples.append((key, sample))
            continue
        files_by_stem = defaultdict(list)
        for file in sample.other_files:
            files_by_stem[_stem(file)].append(file)
        samples += [(_stem(image), _Sample([image], files_by_stem[_stem(image)])) for image in sample.images]
    return samples


def _is_one_sample(key: str, sample: _Sample, common_fields: set[str]) -> bool:
    """Whether files that share a key are one sample, and not separate images with a dot in their names."""
    fields = [_field(key, image) for image in sample.images]
    if any(map(_MASK_FIELD.fullmatch, fields)):
        return True  # `0.jpg` and `0.seg.png`

    label_files = [file for file in sample.other_files if file.name.lower().endswith(_LABEL_SUFFIXES)]
    dotted_stems = {_stem(image) for image in sample.images} - {key}
    has_common_field = not common_fields.isdisjoint(fields)
    has_one_image = len(sample.images) == 1
    if any(_stem(file) in dotted_stems for file in label_files):
        # `0.input.jpg` and `0.input.cls` are one sample. `cat.1.jpg` and `cat.1.cls` go by their whole stem.
        return has_common_field and has_one_image
    if has_common_field:
        return True  # `0.left.jpg` and `0.right.jpg`
    if label_files:
        return True  # `0.1.jpg` and `0.2.jpg`, which share `0.cls`
    return has_one_image  # `cat.1.jpg` and `cat.2.jpg` are two samples


def _main_images(key: str, sample: _Sample) -> list[NamedMember]:
    """The sample's image to classify. There are several only if their fields do not tell them apart."""
    images = [image for image in sample.images if not _MASK_FIELD.fullmatch(_field(key, image))]
    if not images:
        images = sample.images
    for pattern in (_MAIN_IMAGE_FIELD, _JPEG_FIELD):
        preferred = [image for image in images if pattern.fullmatch(_field(key, image))]
        if preferred:
            images = preferred
    return images


def _record_of(key: str, sample: _Sample, label_column: str | None, index: Index) -> dict[str, str]:
    """The sample's row of the table: the items of its JSON files, and the text of its other label files."""
    if label_column == NO_LABELS:
        return {}
    suffixes: tuple[str, ...] = _LABEL_SUFFIXES
    if label_column is not None:
        suffixes += ("." + label_column.lower().removeprefix("."),)

    record: dict[str, Any] = {}
    for file in sample.other_files:
        name = _field(key, file)
        if not name.endswith(suffixes):
            continue
        try:
            text = index.content_of(file).decode("utf-8-sig")
            if text and name.endswith(".json"):
                items = json.loads(text)
                record.update(items if isinstance(items, dict) else {})
            elif text:
                record[name] = text
        except (ValueError, RecursionError):
            index.lost.append(replace(file, problem="its label is not UTF-8 text, or not JSON"))
    return {heading: as_cell(value).strip()[:_LONGEST_CELL] for heading, value in record.items()}


def _key(member: NamedMember) -> str:
    return re.sub(r"\.[^/]*$", "", member.name, count=1)


def _stem(member: NamedMember) -> str:
    """The name before its last dot."""
    return member.name.rpartition(".")[0]


def _field(key: str, member: NamedMember) -> str:
    return member.name.removeprefix(key).lower()
