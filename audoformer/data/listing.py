"""Find the images in a folder or a list file, with whatever labels they come with."""

import os
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from audoformer.data.entries import MAX_IMAGES, Entry, class_key, is_image_name
from audoformer.data.list_files import read_list
from audoformer.errors import InputError
from audoformer.reporting import Reporter

_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}


def list_images(
    data: str | Path, classes: Collection[str] = (), reporter: Reporter | None = None
) -> list[Entry]:
    """List `data`. `classes` are the model's, if there is one yet."""
    # Links stay unresolved: a link's own place is what names its class.
    location = Path(os.path.normpath(Path(data).expanduser().absolute()))
    try:
        if location.is_dir():
            entries = _read_folder(
                location, {class_key(name) for name in classes}, reporter or Reporter(quiet=True)
            )
        elif not location.exists():
            raise InputError(f"{data} does not exist.")
        elif is_image_name(location.name):
            entries = [Entry(location, None)]
        else:
            entries = read_list(location, classes)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    if not entries:
        raise InputError(f"{data} holds no images (JPEG, PNG, WebP, BMP, TIFF, GIF, AVIF or PPM).")
    return entries


def _read_folder(root: Path, class_keys: set[str], reporter: Reporter) -> list[Entry]:
    found = list(reporter.track(islice(_walk(root, (), frozenset()), MAX_IMAGES + 1), "Listing images"))
    if len(found) > MAX_IMAGES:
        raise InputError(f"{root} holds more than the limit of {MAX_IMAGES:,} images.")
    level = 0
    while found and _is_wrapper(found, level, class_keys):
        level += 1
    return [Entry(root.joinpath(*parts), parts[level] if len(parts) > level + 1 else None) for parts in found]


def _is_wrapper(found: list[tuple[str, ...]], level: int, class_keys: set[str]) -> bool:
    """Whether one folder, such as Office-31's `images`, holds all the class folders at this level."""
    name = found[0][level]
    return (
        all(len(parts) > level + 1 and parts[level] == name for parts in found)
        and any(len(parts) > level + 2 for parts in found)
        and class_key(name) not in class_keys
    )


def _walk(folder: Path, parts: tuple[str, ...], above: frozenset[Path]) -> Iterator[tuple[str, ...]]:
    real = folder.resolve()
    if real in above:  # a link back to a folder that contains it
        return
    with os.scandir(folder) as scan:
        children = sorted(scan, key=lambda child: child.name)
    for child in children:
        if child.name.startswith(".") or child.name in _SYSTEM_FOLDERS:
            continue
        if child.is_dir():
            yield from _walk(folder / child.name, (*parts, child.name), above | {real})
        elif is_image_name(child.name):
            yield (*parts, child.name)
