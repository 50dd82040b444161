"""One reading of every image, which feeds the caller as it goes and ends by naming all the bad ones."""

import hashlib
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice, tee
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from audoformer.data.datasets import DatasetItem, pixel_digest
from audoformer.data.pictures import Examiner, Finding, Picture
from audoformer.data.preprocessing import Preprocessing
from audoformer.data.sources import File, Member, Source
from audoformer.data.workers import read_ahead
from audoformer.errors import InputError, some_of
from audoformer.reporting import Reporter
from audoformer.runtime.processes import ALONE, Processes

_PROBLEMS_NAMED = 20
_PROBES = 4  # a dataset's items have no names, so the processes compare the pictures of a few
_BLOCK = 1024


@dataclass(frozen=True)
class Reading:
    """How images are read."""

    model: Callable[[], Preprocessing] | None = None
    """The model's preprocessing, which a dataset's tensors may have been through."""
    digest_of: Callable[[Image.Image], bytes] = pixel_digest
    label_column: str | None = None
    processes: Processes = ALONE
    """The processes that share the files out among them."""


class Scan:
    def __init__(self, sources: Sequence[Source], reading: Reading, reporter: Reporter) -> None:
        self.sources = sources
        self._reading = reading
        self._reporter = reporter
        shared = reading.processes.size > 1 and _listed_alike(sources, reading)
        self._processes = reading.processes if shared else ALONE
        self._owners = _owners(sources, self._processes.size)
        self.own: list[int] = (self._owners == self._processes.rank).nonzero()[:, 0].tolist()
        self._found: dict[int, Finding] = {}
        self.has_bad = False
        """Among the images that this process has read so far."""
        self.squares: Tensor | None = None
        """Where a reader that keeps the pictures leaves them."""

    def pictures(self, examiner: Examiner, ahead: int = 0, as_listed: bool = False) -> Iterator[Picture]:
        """This process's sound images. A picture's data is valid until the next is asked for.

        Where nothing is learnt from them, they may come `as_listed`.
        """
        examiner = replace(examiner, digest_of=self._reading.digest_of)
        groups, to_read = tee(
            ([at] for at in sorted(self.own, key=self._stored_at)) if as_listed else self._groups()
        )
        read = read_ahead(
            examiner,
            self.sources,
            chain.from_iterable(to_read),
            len(self.own),
            examiner.slot_bytes,
            ahead and max(ahead, _BLOCK),
        )
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning), closing(read):
            tracked = self._reporter.track(read, "Reading images", len(self.own))
            for group in groups:
                pictures = [
                    Picture(at, found, np.array(slot[: found.length], copy=len(group) > 1))
                    for at, found, slot in islice(tracked, len(group))
                ]
                self._found.update((picture.position, picture.finding) for picture in pictures)
                self.has_bad |= any(picture.finding.problem is not None for picture in pictures)
                pictures.sort(key=lambda picture: picture.finding.content)
                yield from (picture for picture in pictures if picture.finding.problem is None)

    def _stored_at(self, at: int) -> tuple[str, int]:
        source = self.sources[at]
        return (str(source.archive), source.position) if isinstance(source, Member) else ("", at)

    def _groups(self) -> Iterator[list[int]]:
        """Files by their size, and those of one size together, to be sorted by content.

        Paths carry labels, and an image's place in a batch can change the rounding of its embedding.
        """
        places = sorted((*_place_of(self.sources[at]), at) for at in self.own)
        for _, alike in groupby(places, lambda place: place[:3]):
            while group := [place[-1] for place in islice(alike, _BLOCK)]:
                yield group

    def check(self) -> None:
        for _ in self.pictures(Examiner(), as_listed=True):
            pass

    def complete(self, rows: Tensor) -> None:
        """Each process has filled the rows of its own images, and gets the others."""
        self._processes.complete(rows, self._owners)

    def readable(self, skip_bad: bool) -> list[tuple[bytes, int]]:
        """After the reading: a digest of each sound image, and its position, sorted by the digest.

        Training on this order is what makes its result independent of the labels in the paths.
        """
        findings = {
            at: found for share in self._processes.collect(self._found) for at, found in share.items()
        }
        good, problems, reporter = [], [], self._reporter
        doubts: dict[str, list[str]] = {}
        for position, source in enumerate(self.sources):
            if (found := findings[position]).problem is None:
                good.append((found.digest, position))
            else:
                problems.append(f"{source}: {found.problem}")
            if found.doubt:
                doubts.setdefault(found.doubt, []).append(str(source))
            if isinstance(source, DatasetItem):
                source.label, source.pixels = found.label, found.pixels
        rest = len(problems) - _PROBLEMS_NAMED
        named = "".join(
            f"\n  {line}" for line in problems[:_PROBLEMS_NAMED] + [f"and {rest:,} more"] * (rest > 0)
        )
        if not good:
            raise InputError(f"None of the {len(self.sources):,} images can be read:{named}")
        if problems and not skip_bad:
            count = f"{len(problems):,} of {len(self.sources):,}"
            raise InputError(f"{count} images cannot be read (--skip-bad leaves them out):{named}")
        for problem in problems[:_PROBLEMS_NAMED]:
            reporter.warn(f"Skipped {problem}")
        if rest > 0:
            reporter.warn(f"Skipped {rest:,} more images that cannot be read, {len(problems):,} in all.")
        for doubt, names in sorted(doubts.items()):
            reporter.warn(f"{len(names):,} images {doubt}: {some_of(sorted(names), 3)}.")
        return sorted(good)


def readable_in_content_order(
    sources: Sequence[Source], skip_bad: bool, reporter: Reporter, reading: Reading | None = None
) -> list[tuple[bytes, int]]:
    (scan := Scan(sources, reading or Reading(), reporter)).check()
    return scan.readable(skip_bad)


def _place_of(source: Source) -> tuple[str, int, int, int]:
    """An archive, a block of neighbours in it, a size, and a position in the archive."""
    if isinstance(source, Member):
        return str(source.archive), source.position // _BLOCK, source.size, source.position
    with suppress(OSError, ValueError):  # reading it names the fault
        return "", 0, source.stat().st_size if isinstance(source, Path) else 0, 0
    return "", 0, 0, 0


def _owners(sources: Sequence[Source], processes: int) -> Tensor:
    """Whole shards, if there are enough. Otherwise they take turns, which spreads a run of large files."""
    shards = sorted({source.archive for source in sources if isinstance(source, Member)})
    turns = {shard: at for at, shard in enumerate(shards)} if len(shards) >= processes else {}
    own = [turns.get(s.archive, at) if isinstance(s, Member) else at for at, s in enumerate(sources)]
    return torch.tensor(own) % processes


def _listed_alike(sources: Sequence[Source], reading: Reading) -> bool:
    """Whether a position means one image to all the processes, though machines may mount it elsewhere."""
    paths = [str(source) for source in sources if isinstance(source, File)]
    root = len(os.path.commonprefix(paths))  # noqa: RUF071 (commonpath refuses paths on two drives)
    items, examine = (
        [source for source in sources if not isinstance(source, File)],
        Examiner((), pixel_digest),
    )
    probes = [examine(item, np.empty(0)).digest for item in items[:: len(items) // _PROBES + 1]]
    listing = repr(([path[root:] for path in paths], len(items), probes)).encode()
    return len(set(reading.processes.collect(hashlib.sha256(listing).digest()))) == 1
