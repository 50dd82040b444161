"""The first reading of a list of images. It passes the good ones on, and ends by naming all the bad ones."""

import hashlib
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from audoformer.data.datasets import DatasetItem, pixel_digest
from audoformer.data.preprocessing import Preprocessing
from audoformer.data.single_image import ImageInfo, ReadImage, SingleImageReader
from audoformer.data.sources import File, Member, Source
from audoformer.data.workers import read_images
from audoformer.errors import InputError, some_of
from audoformer.reporting import Reporter
from audoformer.runtime.processes import ALONE, Processes

_PROBLEMS_NAMED = 20
_ITEMS_COMPARED = 4  # a dataset's items have no names, so the processes compare the pixels of a few
_BLOCK = 1024  # the most images that are held in order to be sorted


@dataclass(frozen=True)
class ReadOptions:
    """How images are listed and read."""

    preprocessing: Callable[[], Preprocessing] | None = None
    """Gives the model's preprocessing. It is called only if a dataset's items are normalised tensors."""
    item_digest: Callable[[Image.Image], bytes] = pixel_digest
    """How a dataset's item is hashed."""
    label_column: str | None = None
    processes: Processes = ALONE
    """The processes that share the files out among them."""


class ImageChecker:
    """Reads each image once, and remembers what was wrong. Each process reads its own share."""

    def __init__(self, sources: Sequence[Source], options: ReadOptions, reporter: Reporter) -> None:
        self._sources = sources
        self._item_digest = options.item_digest
        self._reporter = reporter
        is_shared = options.processes.size > 1 and _listed_alike(sources, options.processes)
        self.processes = options.processes if is_shared else ALONE
        self.owners = _owners(sources, self.processes.size)
        """For each image, the rank of the process that reads it."""
        self.own_rows: list[int] = (self.owners == self.processes.rank).nonzero()[:, 0].tolist()
        self.found_bad = False
        """Whether this process has met a bad image so far."""
        self.infos: dict[int, ImageInfo] = {}
        """By their rows, the images that this process has read. After `finish`, it has all of them."""

    def good_images(
        self, reader: SingleImageReader, ahead: int = 0, as_listed: bool = False
    ) -> Iterator[ReadImage]:
        """This process's readable images. An image's data is valid until the next is asked for.

        Unless they may come `as_listed`, their order does not depend on their paths. Paths carry labels, and
        an image's place in a batch can change the rounding of its embedding.
        """
        reader = replace(reader, item_digest=self._item_digest)
        groups = self._in_stored_order() if as_listed else self._grouped_by_size()
        if ahead:
            ahead = max(ahead, _BLOCK)  # so that the workers go on while a group is sorted and used
        rows = list(chain.from_iterable(groups))
        results = read_images(reader, self._sources, rows, ahead)
        # Images have a limit of their own here, which is above that of Pillow's warning.
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            closing(results),
        ):
            tracked = self._reporter.track(results, "Reading images", len(rows))
            for group in groups:
                good = []
                for image in islice(tracked, len(group)):
                    self.infos[image.row] = image.info
                    if image.info.problem is None:
                        good.append(image._replace(data=image.data.copy()) if len(group) > 1 else image)
                    else:
                        self.found_bad = True
                yield from sorted(good, key=lambda image: image.info.content)

    def finish(self, skip_bad: bool) -> list[tuple[bytes, int]]:
        """The digest and the row of each readable image, sorted by the digest. Bad images are named here.

        Training on this order is what makes its result independent of the labels in the paths.
        """
        if not self.infos:  # no pixels were wanted, so the images have not been read yet
            for _ in self.good_images(SingleImageReader(), as_listed=True):
                pass
        for share in self.processes.collect(self.infos):
            self.infos.update(share)

        good = []
        problems = []
        names_by_warning: dict[str, list[str]] = {}
        for row, source in enumerate(self._sources):
            info = self.infos[row]
            if info.problem is None:
                good.append((info.digest, row))
            else:
                problems.append(f"{source}: {info.problem}")
            if info.warning:
                names_by_warning.setdefault(info.warning, []).append(str(source))
            if isinstance(source, DatasetItem):
                source.label = info.label
                source.pixel_count = info.pixel_count

        self._report_bad_images(problems, skip_bad)
        for warning, names in sorted(names_by_warning.items()):
            summary = f"{len(names):,} images {warning}"
            self._reporter.warn(f"{summary}: {some_of(sorted(names), 3)}.", without_names=f"{summary}.")
        return sorted(good)

    def _report_bad_images(self, problems: list[str], skip_bad: bool) -> None:
        total = len(self._sources)
        named = problems[:_PROBLEMS_NAMED]
        unnamed = len(problems) - len(named)
        lines = "".join(f"\n  {problem}" for problem in named)
        if unnamed:
            lines += f"\n  and {unnamed:,} more"
        if len(problems) == total:
            raise InputError(f"None of the {total:,} images can be read:{lines}")
        if problems and not skip_bad:
            raise InputError(
                f"{len(problems):,} of {total:,} images cannot be read (--skip-bad leaves them out):{lines}"
            )
        summary = f"Skipped {len(problems):,} images that cannot be read."
        for problem in named:
            self._reporter.warn(f"Skipped {problem}", without_names=summary)
        if unnamed:
            rest = f"Skipped {unnamed:,} more images that cannot be read, {len(problems):,} in all."
            self._reporter.warn(rest, without_names=summary)

    def _in_stored_order(self) -> list[list[int]]:
        """Groups of one row: files as they were listed, and an archive's members as it stores them."""

        def place(row: int) -> tuple[str, int]:
            source = self._sources[row]
            return (str(source.archive), source.position) if isinstance(source, Member) else ("", row)

        return [[row] for row in sorted(self.own_rows, key=place)]

    def _grouped_by_size(self) -> list[list[int]]:
        """Rows in the order of their files' sizes. Files of one size are a group, to be sorted by content."""
        places = sorted((*_place_by_size(self._sources[row]), row) for row in self.own_rows)
        groups = []
        for _, alike in groupby(places, lambda place: place[:3]):
            rows = [place[-1] for place in alike]
            groups += [rows[start : start + _BLOCK] for start in range(0, len(rows), _BLOCK)]
        return groups


def readable_in_content_order(
    sources: Sequence[Source], skip_bad: bool, reporter: Reporter, options: ReadOptions | None = None
) -> list[tuple[bytes, int]]:
    """Check the images without keeping any pixels. The result is that of `ImageChecker.finish`."""
    return ImageChecker(sources, options or ReadOptions(), reporter).finish(skip_bad)


def _place_by_size(source: Source) -> tuple[str, int, int, int]:
    """A key to sort by: the archive, a block of neighbours in it, the size, and the place in the archive."""
    if isinstance(source, Member):
        return str(source.archive), source.position // _BLOCK, source.size, source.position
    try:
        size = source.stat().st_size if isinstance(source, Path) else 0
    except (OSError, ValueError):  # reading the file will name the fault
        size = 0
    return "", 0, size, 0


def _owners(sources: Sequence[Source], processes: int) -> Tensor:
    """The rank that reads each image.

    Each process gets whole archives, if there are enough. Otherwise the processes take turns, which spreads a
    run of large files evenly.
    """
    turns = list(range(len(sources)))
    archives = sorted({source.archive for source in sources if isinstance(source, Member)})
    if len(archives) >= processes:
        turn_of_archive = {archive: turn for turn, archive in enumerate(archives)}
        for row, source in enumerate(sources):
            if isinstance(source, Member):
                turns[row] = turn_of_archive[source.archive]
    return torch.tensor(turns) % processes


def _listed_alike(sources: Sequence[Source], processes: Processes) -> bool:
    """Whether every process lists the same images in the same order, wherever its machine mounts them."""
    paths = [str(source) for source in sources if isinstance(source, File)]
    root_length = len(os.path.commonprefix(paths))  # noqa: RUF071 (commonpath refuses paths on two drives)
    items = [source for source in sources if not isinstance(source, File)]
    read = SingleImageReader(item_digest=pixel_digest)
    some_digests = [read(item, np.empty(0)).digest for item in items[:: len(items) // _ITEMS_COMPARED + 1]]
    listing = repr(([path[root_length:] for path in paths], len(items), some_digests))
    return len(set(processes.collect(hashlib.sha256(listing.encode()).digest()))) == 1
