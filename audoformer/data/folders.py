"""Walk a folder, and tell which of its subfolders are the classes."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from audoformer.data.archives import is_archive_name
from audoformer.data.classes import ClassFinder
from audoformer.data.entries import BESIDE_IMAGES, is_hidden, is_image_name, splits_in

Parts = tuple[str, ...]
"""A path below a folder, as the names along it."""


def walk(root: Path, search_depth: int | None = None) -> Iterator[Parts]:
    """The images, archives and label files below `root`, in sorted order.

    With a `search_depth` it goes no deeper than that, and skips the folders that it may not read.
    """

    def visit(folder: Path, parts: Parts, ancestors: frozenset[Path]) -> Iterator[Parts]:
        real = folder.resolve()
        if real in ancestors:  # a link leads back up
            return
        if search_depth is not None and len(parts) > search_depth:
            return
        try:
            with os.scandir(folder) as scan:
                children = sorted(scan, key=lambda child: child.name)
        except OSError:
            if search_depth is None:
                raise
            return
        for child in children:
            if is_hidden(child.name):
                continue
            if child.is_dir():
                yield from visit(folder / child.name, (*parts, child.name), ancestors | {real})
            elif is_image_name(child.name) or child.name in BESIDE_IMAGES or is_archive_name(child.name):
                yield (*parts, child.name)

    return visit(root, (), frozenset())


def folder_labels(images: Sequence[Parts], classes: Sequence[str]) -> list[str | None]:
    """The name of each image's class folder, or None for an image that lies above those folders."""
    finder = ClassFinder(classes)
    level = 0
    while _classes_lie_deeper(images, level, finder):
        level += 1
    return [parts[level] if len(parts) > level + 1 else None for parts in images]


def _classes_lie_deeper(images: Sequence[Parts], level: int, finder: ClassFinder) -> bool:
    """Whether the folders at this level only hold the class folders, as `images/` and `train/` do."""
    names = _folders_at(images, level)
    names_below = _folders_at(images, level + 1)
    if not names_below or any(map(finder.matches, names)):
        return False
    if finder.names_most_of(sorted(names_below)):
        return True
    if any(len(parts) <= level + 1 for parts in images):  # some images lie beside these folders
        return False
    if len(names) == 1:
        return True
    # A source's splits are left to be refused as classes, or it would train on its own test images.
    is_target = bool(finder.classes)
    return is_target and all(map(splits_in, names))


def _folders_at(images: Sequence[Parts], level: int) -> set[str]:
    return {parts[level] for parts in images if len(parts) > level + 1}
