"""Find the files that a list names, even where it gives bare names or paths from another machine."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from audoformer.data.entries import is_image_name, splits_in
from audoformer.data.folders import Parts
from audoformer.data.list_files import Row
from audoformer.errors import InputError, some_of
from audoformer.reporting import Reporter

# The two groups are the file's name with and without the prefix that an upload gets.
_LABEL_STUDIO_ADDRESS = re.compile(r"/data/(?:upload/(?:\d+/)?|local-files/\?d=)((?:[0-9a-f]{8}-)?(.+))")
_URL = re.compile(r"\w+://\w")


def locate(
    file: Path,
    rows: Sequence[Row],
    exists: Callable[[Path], bool],
    nearby: Iterable[Parts],
    reporter: Reporter,
) -> list[Path]:
    """The path of each row of the list `file`, counted from the list's folder.

    If no image is where the list says, each is looked for among the `nearby` images below that folder.
    """
    paths = [_as_stated(file.parent, row.path, exists) for row in rows]
    if not rows or any(is_image_name(path.name) and exists(path) for path in paths):
        return paths

    by_name = _by_file_name(nearby, splits_in(file.stem))
    folders = set()
    for index, row in enumerate(rows):
        found = [os.path.normpath(file.parent.joinpath(*parts)) for parts in _matches(row.path, by_name)]
        if len(found) > 1:
            raise InputError(
                f"{file}, line {row.line}: {row.path[:80]!r} could be any of {some_of(found, 3)}. "
                "Give the paths in full."
            )
        if found:
            paths[index] = Path(found[0])
            folders.add(str(paths[index].parent))

    first = rows[0].path
    if folders:
        reporter.say(f"The images that {file.name} names are in {some_of(sorted(folders), 3)}.")
    elif not is_image_name(first):
        raise InputError(
            f"{file} has no column of image paths, and no image near it is named {first[:80]!r}."
        )
    return paths


def _as_stated(folder: Path, path: str, exists: Callable[[Path], bool]) -> Path:
    if "\\" in path or not path.isascii():
        # Windows writes backslashes, and macOS spells an accent as a letter and a mark.
        slashed = path.replace("\\", "/")
        forms = (path, slashed, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed))
        path = next((form for form in forms if exists(folder / form)), slashed)
    return Path(os.path.normpath(folder / path))


def _by_file_name(images: Iterable[Parts], own_splits: frozenset[str]) -> dict[str, list[Parts]]:
    """The images under their names, with and without the suffix. `train.csv` gets none from `test/`."""
    by_name: dict[str, list[Parts]] = defaultdict(list)
    for parts in images:
        *folders, name = parts
        of_folders = map(splits_in, folders)
        if own_splits and any(splits and splits.isdisjoint(own_splits) for splits in of_folders):
            continue
        by_name[name].append(parts)
        by_name[name.rpartition(".")[0]].append(parts)
    return by_name


def _matches(listed: str, by_name: dict[str, list[Parts]]) -> list[Parts]:
    """The images whose path is the end of the listed one, or ends in it."""
    for path in _local_paths(listed):
        parts = [part for part in re.split(r"[/\\]", path) if part not in ("", ".", "..")]
        if not parts:
            continue
        found = [image for image in by_name.get(parts[-1], ()) if _end_alike(image[:-1], parts[:-1])]
        if found:
            return found
    return []


def _end_alike(folders: Sequence[str], others: Sequence[str]) -> bool:
    return all(one == other for one, other in zip(reversed(folders), reversed(others), strict=False))


def _local_paths(listed: str) -> list[str]:
    """What an image that a tool knows by an address may be called on the disk. Nothing is downloaded."""
    address = _LABEL_STUDIO_ADDRESS.search(listed)
    if address:
        return [unquote(name) for name in address.groups()]
    if _URL.match(listed):
        return [unquote(urlsplit(listed).path)]
    return [listed]
