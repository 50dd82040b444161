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


@dataclass(frozen=True)
class GivenLabels:
    sources: list[Source]
    """The labelled images, which join the target if it does not have them."""
    by_digest: dict[bytes, int]

    def for_images(self, images: ImageSet) -> Tensor:
        """A class for each image, or -1. A copy of a labelled image is labelled too."""
        return torch.tensor([self.by_digest.get(digest, UNLABELLED) for digest in images.digests])


def read_given_labels(
    labelled: Any, classes: list[str], skip_bad: bool, options: ReadOptions, reporter: Reporter
) -> GivenLabels:
    sources: list[Source]
    if locations := listed_in(labelled):
        listed = [_listed(place, classes, reporter, options) for place in locations]
        groups = [[entry for entry in entries if entry.label is not None] for entries in listed]
        sources = [entry.path for group in groups for entry in group]
    else:
        assert options.preprocessing is not None
        sources = list(items := dataset_items(labelled, options.preprocessing, options.label_column))
    readable = readable_in_content_order(sources, skip_bad, reporter, options) if sources else []
    if not locations:
        groups = [
            dataset_entries(labelled, [item.label for item in items], classes, options.label_column, reporter)
        ]
    indices = [at for group in groups if group for at in label_indices(group, classes, Reporter(quiet=True))]
    names = [entry.label for group in groups for entry in group]
    if doubt := doubt_of_order(names, classes):
        reporter.warn(f"--labels: {doubt}")
    unmatched = {
        name for name, at in zip(names, indices, strict=True) if at == UNLABELLED and isinstance(name, str)
    }
    foreign = sorted(name for name in unmatched if class_key(name) not in (*NO_CLASS, *CANNOT_TELL))
    if max(indices, default=UNLABELLED) == UNLABELLED:
        cause = f"the model has no class {some_of(foreign, 3)}" if foreign else "no image in it has a label"
        raise InputError(f"--labels: {cause}. The classes are {some_of(classes, 4)}.")
    if foreign:
        reporter.warn(f"Not used from --labels, because the model has no such class: {some_of(foreign)}.")

    given = GivenLabels([], {})
    for digest, at in sorted(readable, key=lambda pair: pair[1]):
        if indices[at] != UNLABELLED and digest not in given.by_digest:
            given.by_digest[digest] = indices[at]
            given.sources.append(sources[at])
        elif indices[at] not in (UNLABELLED, given.by_digest.get(digest)):
            both = f"{classes[given.by_digest[digest]]} and {classes[indices[at]]}"
            raise InputError(f"--labels gives {sources[at]}, or a copy of it, two classes: {both}.")
    return given


def _listed(place: Any, classes: list[str], reporter: Reporter, options: ReadOptions) -> list[Entry]:
    """--label-column may be meant for the target's table, beside a `review.csv` with its own heading."""
    if (label_column := options.label_column) not in (None, NO_LABELS):
        try:
            return list_images(place, classes, reporter, label_column, options.processes)
        except InputError as error:
            if not isinstance(error.__cause__, NoSuchColumn):
                raise
        reporter.say(f"--labels has no column `{label_column}`, and is read without --label-column.")
    return list_images(place, classes, reporter, processes=options.processes)
