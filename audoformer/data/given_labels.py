"""The true labels of --labels: the only ones that reach training."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from audoformer.data.checking import ReadOptions, readable_in_content_order
from audoformer.data.classes import CANNOT_TELL, NO_CLASS, UNLABELLED, doubt_of_order, label_indices
from audoformer.data.columns import NO_LABELS, NoSuchColumn
from audoformer.data.dataset_labels import dataset_entries
from audoformer.data.datasets import dataset_items
from audoformer.data.entries import Entry, class_key
from audoformer.data.image_set import ImageSet, listed_in
from audoformer.data.listing import list_images
from audoformer.data.sources import Source
from audoformer.errors import InputError, some_of
from audoformer.reporting import Reporter

NONE_OF_THE_CLASSES = -2
"""The label of an image that was said to be of no class. It is the number that `Adapter` takes for that."""


@dataclass(frozen=True)
class GivenLabels:
    sources: list[Source]
    """The labelled images, which join the target if it does not have them."""
    by_digest: dict[bytes, int]
    """For each of them, a class or `NONE_OF_THE_CLASSES`."""

    def for_images(self, images: ImageSet) -> Tensor:
        """A label for each image, or -1 where it has none. A copy of a labelled image is labelled too."""
        return torch.tensor([self.by_digest.get(digest, UNLABELLED) for digest in images.digests])


def read_given_labels(
    labelled: Any, classes: list[str], skip_bad: bool, options: ReadOptions, reporter: Reporter
) -> GivenLabels:
    """Read what --labels gives, which is one or more locations, a pandas table or a `Dataset`."""
    sources: list[Source]
    locations = listed_in(labelled)
    if locations:
        groups = [_labelled_entries(place, classes, reporter, options) for place in locations]
        sources = [entry.path for group in groups for entry in group]
        readable = readable_in_content_order(sources, skip_bad, reporter, options) if sources else []
    else:
        assert options.preprocessing is not None
        items = dataset_items(labelled, options.preprocessing, options.label_column)
        sources = list(items)
        readable = readable_in_content_order(sources, skip_bad, reporter, options)  # which finds their labels
        item_labels = [item.label for item in items]
        groups = [dataset_entries(labelled, item_labels, classes, options.label_column, reporter)]
    labels = _as_numbers(groups, classes, reporter)

    def name_of(label: int) -> str:
        return "none" if label == NONE_OF_THE_CLASSES else classes[label]

    labelled_sources = []
    by_digest: dict[bytes, int] = {}
    for digest, row in sorted(readable, key=lambda pair: pair[1]):
        label = labels[row]
        if label == UNLABELLED:
            continue
        if digest not in by_digest:
            by_digest[digest] = label
            labelled_sources.append(sources[row])
        elif label != by_digest[digest]:
            both = f"{name_of(by_digest[digest])} and {name_of(label)}"
            raise InputError(f"--labels gives {sources[row]}, or a copy of it, two classes: {both}.")
    return GivenLabels(labelled_sources, by_digest)


def _labelled_entries(
    place: Any, classes: list[str], reporter: Reporter, options: ReadOptions
) -> list[Entry]:
    """The images at one location that have a label."""
    column = None if options.label_column == NO_LABELS else options.label_column
    try:
        entries = list_images(place, classes, reporter, column, options.processes)
    except InputError as error:
        if column is None or not isinstance(error.__cause__, NoSuchColumn):
            raise
        # --label-column may be meant for the target's table, while this is a `review.csv`.
        reporter.say(f"--labels has no column `{column}`, and is read without --label-column.")
        entries = list_images(place, classes, reporter, None, options.processes)
    return [entry for entry in entries if entry.label is not None]


def _as_numbers(groups: list[list[Entry]], classes: list[str], reporter: Reporter) -> list[int]:
    """For each entry, its class, `NONE_OF_THE_CLASSES` or `UNLABELLED`."""
    silent = Reporter(quiet=True)  # its warnings would speak of scoring, so they are worded anew here
    labels = [index for group in groups if group for index in label_indices(group, classes, silent)]
    names = [entry.label for group in groups for entry in group]
    doubt = doubt_of_order(names, classes)
    if doubt:
        reporter.warn(f"--labels: {doubt}")

    foreign = set()
    for row, name in enumerate(names):
        if labels[row] != UNLABELLED or not isinstance(name, str):
            continue
        if class_key(name) in NO_CLASS:
            labels[row] = NONE_OF_THE_CLASSES
        elif class_key(name) not in CANNOT_TELL:
            foreign.add(name)

    if all(label == UNLABELLED for label in labels):
        cause = "no image in it has a label"
        if foreign:
            cause = f"the model has no class {some_of(sorted(foreign), 3)}"
        raise InputError(f"--labels: {cause}. The classes are {some_of(classes, 4)}.")
    if foreign:
        reporter.warn(
            f"Not used from --labels, because the model has no such class: {some_of(sorted(foreign))}."
        )
    return labels
