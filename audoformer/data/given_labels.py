"""The true labels of --labels: the only ones that reach training."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from audoformer.data.checking import readable_in_content_order
from audoformer.data.classes import UNLABELLED, label_indices
from audoformer.data.datasets import DatasetItem, dataset_items
from audoformer.data.decoding import Source
from audoformer.data.entries import Entry
from audoformer.data.image_set import ImageSet, Reading, is_location
from audoformer.data.listing import list_images
from audoformer.errors import InputError, some_of
from audoformer.reporting import Reporter


def item_file_name(index: int) -> str:
    """Of the picture that stands for a dataset's item in a list, which needs a path."""
    return f"dataset-item-{index}.png"


@dataclass(frozen=True)
class GivenLabels:
    sources: list[Source]
    """The labelled images that are to join the target, if it does not have them."""
    by_digest: dict[bytes, int]
    by_item: dict[int, int]

    def for_images(self, images: ImageSet) -> Tensor:
        """A class for each image, or -1. A copy of a labelled image is labelled too."""
        by_digest = dict(self.by_digest)
        for source, digest in zip(images.sources, images.digests, strict=True):
            if isinstance(source, DatasetItem) and source.index in self.by_item:
                by_digest[digest] = self.by_item[source.index]
        return torch.tensor([by_digest.get(digest, UNLABELLED) for digest in images.digests])


def read_given_labels(
    labelled: Any, classes: list[str], for_dataset: bool, skip_bad: bool, reading: Reading, reporter: Reporter
) -> GivenLabels:
    sources: list[Source]
    if is_location(labelled):
        entries = [entry for entry in list_images(labelled, classes, reporter) if entry.label is not None]
        sources = [entry.path for entry in entries]
    else:
        assert reading.model is not None
        sources = list(items := dataset_items(labelled, reading.model))
    readable = readable_in_content_order(sources, skip_bad, reporter) if sources else []
    if not is_location(labelled):
        entries = [Entry(Path(str(item.index)), item.label) for item in items]
    indices = label_indices(entries, classes, Reporter(quiet=True)) if entries else []
    pairs = zip(entries, indices, strict=True)
    foreign = sorted(
        {entry.label for entry, at in pairs if at == UNLABELLED and isinstance(entry.label, str)}
    )
    if max(indices, default=UNLABELLED) == UNLABELLED:
        cause = f"the model has no class {some_of(foreign, 3)}" if foreign else "no image in it has a label"
        raise InputError(f"--labels: {cause}. The classes are {some_of(classes, 4)}.")
    if foreign:
        reporter.warn(f"Not used from --labels, because the model has no such class: {some_of(foreign)}.")

    given = GivenLabels([], {}, {})
    for digest, at in sorted(readable, key=lambda pair: pair[1]):
        if indices[at] == UNLABELLED:
            continue
        if for_dataset and (item := re.fullmatch(r"dataset-item-(\d+)\.png", entries[at].path.name)):
            given.by_item[int(item[1])] = indices[at]
        elif digest not in given.by_digest:
            given.by_digest[digest] = indices[at]
            given.sources.append(sources[at])
        elif given.by_digest[digest] != indices[at]:
            both = f"{classes[given.by_digest[digest]]} and {classes[indices[at]]}"
            raise InputError(f"--labels gives {sources[at]}, or a copy of it, two classes: {both}.")
    return given
