"""The images and labels that one run of an experiment reads, and a digest of their content."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from audoformer.data.checking import ReadOptions
from audoformer.data.given_labels import GivenLabels, read_given_labels
from audoformer.data.image_set import list_data
from audoformer.data.sources import Member, Source
from audoformer.reporting import Reporter


class RunData(NamedTuple):
    """All that decides which images and labels a run gets. Many runs have the same."""

    location: Path
    classes: tuple[str, ...] | None
    """The model's classes, or None for a source set, which defines its own."""
    label_column: str | None
    skip_bad: bool
    labelled: tuple[str, ...]
    """The locations that --labels names."""

    @property
    def options(self) -> ReadOptions:
        return ReadOptions(label_column=self.label_column)

    def given_labels(self) -> GivenLabels:
        if self.classes is None or not self.labelled:
            return GivenLabels([], {})
        silent = Reporter(quiet=True)  # the run shows the same warnings
        return read_given_labels(self.labelled, list(self.classes), self.skip_bad, self.options, silent)

    def digest(self) -> bytes:
        """A hash of each image's file and label. The files are read, but not decoded.

        It does not depend on the files' times, so data that was copied or unpacked again keeps its runs.
        """
        silent = Reporter(quiet=True)
        listing = list_data(self.location, self.classes, silent, "required", self.options)
        digest = hashlib.sha256(repr(listing.labels).encode())
        files = [_file_of(source) for source in listing.sources]
        for file in dict.fromkeys(files):
            digest.update(file_digest(file))
        members = [source.position for source in listing.sources if isinstance(source, Member)]
        digest.update(repr((members, sorted(self.given_labels().by_digest.items()))).encode())
        return digest.digest()


def file_digest(file: Path) -> bytes:
    """The hash of a file's content. It is empty for what cannot be read, which the run will report."""
    try:
        if not file.is_file():
            return b""
        with file.open("rb") as content:
            return hashlib.file_digest(content, "sha256").digest()
    except OSError:
        return b""


def _file_of(source: Source) -> Path:
    """The image's own file, or the archive that holds it."""
    if isinstance(source, Member):
        return source.archive
    assert isinstance(source, Path)
    return source
