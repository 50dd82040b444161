"""A listed, checked and labelled set of images."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from audoformer.data.checking import ReadOptions, readable_in_content_order
from audoformer.data.classes import UNLABELLED, label_indices, source_classes
from audoformer.data.columns import NO_LABELS
from audoformer.data.dataset_labels import dataset_entries
from audoformer.data.datasets import DatasetItem, dataset_items
from audoformer.data.entries import Entry
from audoformer.data.listing import is_frame, list_images
from audoformer.data.loaders.batches import Batches
from audoformer.data.loaders.pixels import PixelSource
from audoformer.data.preprocessing import Preprocessing
from audoformer.data.sources import Source
from audoformer.errors import InputError, some_of
from audoformer.reporting import Reporter

LabelUse = Literal["optional", "required", "ignored"]


class Labels(NamedTuple):
    classes: Sequence[str]
    indices: list[int]
    """For each image, an index into `classes`, or -1."""


@dataclass(frozen=True)
class ImageSet:
    """Images that have been read and found good.

    They are sorted by a hash of their content. So labels have no part in their order, and the first rows are
    a fair sample.
    """

    sources: list[Source]
    digests: list[bytes]
    labels: Tensor
    """Indices into `classes`, and -1 where there is none."""
    classes: list[str]
    listed_order: list[int]
    """The indices of `sources` in the order that the user's folder or list has them."""
    positions: Tensor
    """Each image's row in the `Listing`. `table[positions]` puts a first reading's results in this order."""
    pixels: PixelSource | None = None
    """Gives the images again. Only a set that came from an `ImageReader` has it."""

    def __len__(self) -> int:
        return len(self.sources)

    def name(self, index: int) -> str:
        """What the user knows an image by: its path, or its position in their `Dataset`."""
        source = self.sources[index]
        return str(source.index if isinstance(source, DatasetItem) else source)

    def digest(self, labels: Tensor | None = None) -> str:
        """One hash of all the images, and of these `labels` if they are given."""
        result = hashlib.sha256()
        indices = [UNLABELLED] * len(self) if labels is None else labels.tolist()
        for digest, index in zip(self.digests, indices, strict=True):
            result.update(digest)
            if index >= 0:
                result.update(self.classes[index].encode(errors="replace"))
            elif index != UNLABELLED:
                result.update(b"\xff")  # "none of the classes"; no name in UTF-8 has this byte
        return result.hexdigest()

    def batches(self, indices: Tensor | None = None) -> Batches:
        """These images, or all of them, for `embed`: from memory if they were kept, else from their files."""
        assert self.pixels is not None
        return self.pixels.batches(indices)

    def inputs(self, indices: Tensor) -> Tensor:
        """These images as the model takes them: one [N, channels, height, width] tensor on the device."""
        assert self.pixels is not None
        (inputs,) = self.pixels.inputs([indices.cpu()])
        return inputs


def is_location(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def locations_in(data: Any) -> list[Any]:
    """The folders or files that `data` names; none, if it is a `Dataset`."""
    if isinstance(data, list | tuple) and all(map(is_location, data)):
        return list(data)
    return [data] if is_location(data) else []


def listed_in(data: Any) -> list[Any]:
    """What `list_images` has to be called on: the locations in `data`, or `data` if it is a pandas table."""
    return [data] if is_frame(data) else locations_in(data)


@dataclass(frozen=True)
class Listing:
    """Images that have been found, and not yet read."""

    sources: list[Source]
    """The data's own images in the user's order, and then any further ones."""
    own_count: int
    """How many of them are the data's own."""
    data: Any
    classes: Sequence[str] | None
    """The model's classes, or None for a source set, which defines its own."""
    label_use: LabelUse
    labels: Labels | None
    """None for a `Dataset`, whose labels come only with its images."""
    options: ReadOptions


def list_data(
    data: Any,
    classes: Sequence[str] | None,
    reporter: Reporter,
    labels: LabelUse = "optional",
    options: ReadOptions | None = None,
    further: Sequence[Source] = (),
) -> Listing:
    """List the images for a model with these `classes` or, with None, a source set that defines its own.

    `further` images join the list, without labels.
    """
    options = options or ReadOptions()
    column = NO_LABELS if labels == "ignored" else options.label_column
    locations = listed_in(data)
    own: list[Source]
    found_labels = None
    if locations:
        with reporter.naming_images():
            groups = [
                list_images(place, classes or (), reporter, column, options.processes) for place in locations
            ]
        groups = _without_repeats(groups, labels)
        own = [entry.path for group in groups for entry in group]
        found_labels = _labels_of(groups, classes, labels, reporter)
        if labels == "required":
            _require_a_label(found_labels.indices, data, found_labels.classes)
    else:
        own = list(dataset_items(data, options.preprocessing or _no_model, column))
    listed = set(own)
    sources = own + [source for source in further if source not in listed]
    return Listing(sources, len(own), data, classes, labels, found_labels, options)


def image_set_of(listing: Listing, readable: list[tuple[bytes, int]], reporter: Reporter) -> ImageSet:
    """The set of a listing's `readable` images, which are as `ImageChecker.finish` gives them."""
    classes, indices = listing.labels or _dataset_labels(listing, reporter)
    # A further image is left out if the data has a copy of it.
    own_digests = {digest for digest, row in readable if row < listing.own_count}
    readable = [
        (digest, row) for digest, row in readable if row < listing.own_count or digest not in own_digests
    ]
    digests = [digest for digest, _ in readable]
    rows = [row for _, row in readable]
    labels = [indices[row] if row < listing.own_count else UNLABELLED for row in rows]

    copies = len(digests) - len(set(digests))
    if listing.label_use == "optional" and 2 * copies > len(digests):
        reporter.warn(
            f"{copies:,} of the {len(digests):,} images are copies of others, and tell nothing new."
        )
    if listing.classes is None:
        _require_every_class(labels, classes)
    if listing.label_use == "required":
        _require_a_label(labels, listing.data, classes)
    return ImageSet(
        sources=[listing.sources[row] for row in rows],
        digests=digests,
        labels=torch.tensor(labels),
        classes=list(classes),
        listed_order=sorted(range(len(rows)), key=rows.__getitem__),
        positions=torch.tensor(rows),
    )


def open_images(
    data: Any,
    classes: Sequence[str] | None,
    skip_bad: bool,
    reporter: Reporter,
    labels: LabelUse = "optional",
    options: ReadOptions | None = None,
    further: Sequence[Source] = (),
) -> ImageSet:
    """List and check images where no model waits for their pixels. `ImageReader` also gives the pixels."""
    listing = list_data(data, classes, reporter, labels, options, further)
    readable = readable_in_content_order(listing.sources, skip_bad, reporter, listing.options)
    return image_set_of(listing, readable, reporter)


def _labels_of(
    groups: list[list[Entry]], classes: Sequence[str] | None, use: LabelUse, reporter: Reporter
) -> Labels:
    """Each location's labels are read by themselves, since one may have names and another numbers."""
    entries = [entry for group in groups for entry in group]
    with reporter.naming_images():
        if classes is None:
            classes = source_classes(entries, reporter)
        if use == "ignored":
            return Labels(classes, [UNLABELLED] * len(entries))
        indices = [index for group in groups for index in label_indices(group, classes, reporter)]
    return Labels(classes, indices)


def _dataset_labels(listing: Listing, reporter: Reporter) -> Labels:
    """The labels of a `Dataset` whose items have been read."""
    column = NO_LABELS if listing.label_use == "ignored" else listing.options.label_column
    items = [item for item in listing.sources[: listing.own_count] if isinstance(item, DatasetItem)]
    with reporter.naming_images():
        entries = dataset_entries(
            listing.data, [item.label for item in items], listing.classes, column, reporter
        )
    return _labels_of([entries], listing.classes, listing.label_use, reporter)


def _require_a_label(labels: list[int], data: Any, classes: Sequence[str]) -> None:
    if max(labels, default=UNLABELLED) == UNLABELLED:
        where = some_of(list(map(str, locations_in(data)))) or "the dataset"
        raise InputError(
            f"No image in {where} is labelled with one of the model's classes ({some_of(classes, 4)}). "
            "--label-column names a column of labels. Use `predict` for images without labels."
        )


def _require_every_class(labels: list[int], classes: Sequence[str]) -> None:
    present = set(labels)
    empty = [name for index, name in enumerate(classes) if index not in present]
    if empty:
        raise InputError(
            f"The source has no readable image of class {some_of(empty)}. "
            "Numbered classes must count from 0, without gaps."
        )


def _without_repeats(groups: list[list[Entry]], labels: LabelUse) -> list[list[Entry]]:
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
