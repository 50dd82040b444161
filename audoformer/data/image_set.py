"""A listed, checked and labelled set of images."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from audoformer.data.checking import Reading, Scan
from audoformer.data.classes import UNLABELLED, label_indices, source_classes
from audoformer.data.columns import NO_LABELS
from audoformer.data.dataset_labels import dataset_entries
from audoformer.data.datasets import DatasetItem, dataset_items
from audoformer.data.entries import Entry
from audoformer.data.listing import is_frame, list_images
from audoformer.data.preprocessing import Preprocessing
from audoformer.data.sources import Source
from audoformer.errors import InputError, some_of
from audoformer.reporting import Reporter

Labels = Literal["optional", "required", "ignored"]


@dataclass(frozen=True)
class ImageSet:
    sources: list[Source]
    """In the order of their content, which labels have no part in."""
    digests: list[bytes]
    labels: Tensor
    """Indices into `classes`, and -1 where there is none."""
    classes: list[str]
    listed_order: list[int]
    """The indices of `sources` in the order that the user's folder or list has them."""
    positions: Tensor
    """Where each was among the sources of the `Scan`."""
    squares: Tensor | None = None
    """[listed images, side, side, 3] bytes, in that order, if the reading kept them."""

    def __len__(self) -> int:
        return len(self.sources)

    def name(self, index: int) -> str:
        """What the user knows an image by: its path, or its position in their `Dataset`."""
        source = self.sources[index]
        return str(source.index if isinstance(source, DatasetItem) else source)

    def digest(self, labels: Tensor | None = None) -> str:
        """Of the images and, if they are to count, their labels."""
        names = [""] * len(self) if labels is None else [[*self.classes, ""][at] for at in labels.tolist()]
        parts = (
            content + name.encode(errors="replace") for content, name in zip(self.digests, names, strict=True)
        )
        return hashlib.sha256(b"".join(parts)).hexdigest()


def is_location(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def locations_in(data: Any) -> list[Any]:
    """The folders or files that `data` names; none, if it is a `Dataset`."""
    several = isinstance(data, list | tuple) and all(map(is_location, data))
    return list(data) if several else [data] * is_location(data)


def listed_in(data: Any) -> list[Any]:
    """Those, or the pandas table that it is."""
    return [data] if is_frame(data) else locations_in(data)


def open_images(
    data: Any,
    classes: Sequence[str] | None,
    skip_bad: bool,
    reporter: Reporter,
    labels: Labels = "optional",
    reading: Reading | None = None,
    further: Sequence[Source] = (),
    use: Callable[[Scan], None] = Scan.check,
) -> ImageSet:
    """Open images for a model with these `classes` or, with None, a source set that defines its own.

    `further` images join the set, without labels. `use` reads them, and may encode them as it goes.
    """
    reading, is_source = reading or Reading(), classes is None

    def named(groups: list[list[Entry]]) -> tuple[Sequence[str], list[int]]:
        """Each location's labels are read by themselves: one may have names, and another numbers."""
        found = (
            source_classes([e for group in groups for e in group], reporter) if classes is None else classes
        )
        if labels == "ignored":
            return found, [UNLABELLED] * sum(map(len, groups))
        return found, [at for group in groups for at in label_indices(group, found, reporter)]

    def require_labels(indices: list[int]) -> None:
        if labels == "required" and max(indices) == UNLABELLED:
            where = some_of(list(map(str, locations_in(data)))) or "the dataset"
            raise InputError(
                f"No image in {where} is labelled with one of the model's classes "
                f"({some_of(classes or [], 4)}). --label-column names a column of labels. "
                "Use `predict` for images without labels."
            )

    sources: list[Source]
    column = NO_LABELS if labels == "ignored" else reading.label_column
    if locations := listed_in(data):
        groups = _without_repeats(
            [list_images(place, classes or (), reporter, column, reading.processes) for place in locations],
            labels,
        )
        sources = [entry.path for group in groups for entry in group]
        classes, indices = named(groups)
    else:
        items = dataset_items(data, reading.model or _no_model, column)
        sources = list(items)
    listed = set(sources)
    sources += [source for source in further if source not in listed]
    if locations:
        require_labels(indices)
    use(scan := Scan(sources, reading, reporter))
    readable = scan.readable(skip_bad)
    if not locations:
        classes, indices = named(
            [dataset_entries(data, [item.label for item in items], classes, column, reporter)]
        )
    assert classes is not None
    own = {content for content, at in readable if at < len(indices)}
    readable = [(content, at) for content, at in readable if at < len(indices) or content not in own]
    order = [at for _, at in readable]
    copies = len(readable) - len({content for content, _ in readable})
    if labels == "optional" and 2 * copies > len(readable):
        reporter.warn(
            f"{copies:,} of the {len(readable):,} images are copies of others, and tell nothing new."
        )
    found = torch.tensor(indices + [UNLABELLED] * (len(sources) - len(indices)))[order]
    if is_source and (empty := sorted(set(range(len(classes))) - set(found.tolist()))):
        raise InputError(
            f"The source has no readable image of class {some_of([classes[at] for at in empty])}. "
            "Numbered classes must count from 0, without gaps."
        )
    require_labels(found.tolist())
    return ImageSet(
        sources=[sources[at] for at in order],
        digests=[content for content, _ in readable],
        labels=found,
        classes=list(classes),
        listed_order=sorted(range(len(order)), key=order.__getitem__),
        positions=torch.tensor(order),
        squares=scan.squares,
    )


def _without_repeats(groups: list[list[Entry]], labels: Labels) -> list[list[Entry]]:
    """An image that two locations name counts for the first. A list of files gets a prediction for each."""
    if labels == "ignored" and all(len(group) == 1 for group in groups):
        return groups
    earlier: set[Source] = set()
    kept = []
    for group in groups:
        kept.append([entry for entry in group if entry.path not in earlier])
        earlier.update(entry.path for entry in group)
    return list(filter(None, kept))


def _no_model() -> Preprocessing:
    raise InputError("a tensor of floats needs a model to be read for. Give PIL images.")
