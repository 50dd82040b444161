"""A listed, checked and labelled set of images."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from audoformer.data.checking import readable_in_content_order
from audoformer.data.classes import UNLABELLED, label_indices, source_classes
from audoformer.data.datasets import SpooledDataset
from audoformer.data.listing import list_images
from audoformer.errors import InputError, some_of
from audoformer.reporting import Reporter

Labels = Literal["optional", "required", "ignored"]


@dataclass(frozen=True)
class ImageSet:
    paths: list[Path]
    """In the order of their content, which labels have no part in."""
    labels: Tensor
    """Indices into `classes`, and -1 where there is none."""
    classes: list[str]
    listed_order: list[int]
    """The indices of `paths` in the order that the user's folder or list has them."""
    digest: str
    """Of the images' bytes and, for a source, their labels."""
    from_dataset: bool

    def name(self, index: int) -> str:
        """What the user knows an image by: its path, or its position in their `Dataset`."""
        return self.paths[index].stem if self.from_dataset else str(self.paths[index])


def open_images(
    data: str | Path | SpooledDataset,
    classes: Sequence[str] | None,
    skip_bad: bool,
    reporter: Reporter,
    labels: Labels = "optional",
) -> ImageSet:
    """Open images for a model with these `classes` or, with None, a source set that defines its own."""
    entries = data.entries if isinstance(data, SpooledDataset) else list_images(data, classes or (), reporter)
    is_source = classes is None
    classes = source_classes(entries, reporter) if classes is None else classes
    indices = (
        [UNLABELLED] * len(entries) if labels == "ignored" else label_indices(entries, classes, reporter)
    )
    readable = readable_in_content_order([entry.path for entry in entries], skip_bad, reporter)
    order, digest = [at for _, at in readable], hashlib.sha256()
    for content, at in readable:
        digest.update(content + (classes[indices[at]].encode(errors="replace") if is_source else b""))
    if is_source and (empty := sorted(set(range(len(classes))) - {indices[at] for at in order})):
        raise InputError(
            f"The source has no readable image of class {some_of([classes[at] for at in empty])}. "
            "Numbered classes must count from 0, without gaps."
        )
    if labels == "required" and all(indices[at] == UNLABELLED for at in order):
        raise InputError(
            f"No image in {data} is labelled with one of the model's classes ({some_of(classes, 4)}). "
            "Use `predict` for images without labels."
        )
    return ImageSet(
        paths=[entries[at].path for at in order],
        labels=torch.tensor(indices)[order],
        classes=list(classes),
        listed_order=sorted(range(len(order)), key=order.__getitem__),
        digest=digest.hexdigest(),
        from_dataset=isinstance(data, SpooledDataset),
    )
