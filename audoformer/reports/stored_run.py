"""Reads what a finished adaptation stored about its images."""

import hashlib
import json
import os
import warnings
from functools import cached_property
from pathlib import Path

from PIL import Image
from safetensors import SafetensorError
from safetensors.numpy import load_file

from audoformer.data.classes import CANNOT_TELL, ClassFinder
from audoformer.data.datasets import ITEM_DIGEST
from audoformer.data.decoding import as_shown, decoded
from audoformer.data.entries import class_key
from audoformer.data.listing import image_named
from audoformer.data.sources import content_of
from audoformer.errors import InputError
from audoformer.reports.image_names import image_names
from audoformer.runs import review
from audoformer.runs.folder import read_summary
from audoformer.runs.migrations import upgraded_analysis
from audoformer.runs.names import ANALYSIS, CONFIG, PREDICTIONS, REVIEW, SUMMARY


def finished_folder(run: Path) -> Path:
    """The folder with the run's summary: `run` itself, or the adapted stage below it."""
    for folder in (run, run / "adapted"):
        if (folder / SUMMARY).is_file():
            return folder
    raise InputError(f"{run} holds no finished run: it has no {SUMMARY}.")


class StoredRun:
    """A finished adaptation.

    An image is known by its index in `names`, which every array follows. A class of -1 is none.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.summary = read_summary(folder)
        if self.summary.stage != "adapt":
            raise InputError(f"{folder} holds a source model, and not an adaptation.")
        try:
            self.config = json.loads((folder / CONFIG).read_bytes())
            self.classes: list[str] = self.config["class_names"]
            self.analysis = upgraded_analysis(load_file(folder / ANALYSIS))
            self.names = image_names(self.analysis, folder / PREDICTIONS)
            self.labels = self.analysis["labels"]
            """The true classes that came with the images and only scored the run."""
            self.before = self.analysis["predicted_before"]
            self.after = self.analysis["predicted_after"]
        except (OSError, KeyError, ValueError, SafetensorError) as error:
            raise InputError(
                f"Cannot read {folder}: a file of the run is missing or was changed ({error})."
            ) from error
        self.trained_on = self.analysis["trained_on"]
        """True for the images whose label the model was given, which are never scored."""
        self.compared = self.analysis["compared"]
        """True for the images that the original model classified. The others have `after` as `before`."""
        self.review_order: list[int] = self.analysis["review_order"].tolist()
        """The changed images that can be scored, in the random order in which they are drawn for review."""
        self.suggested: list[int] = self.analysis["suggested"].tolist()
        """The images whose labels would teach the model most."""
        self.finder = ClassFinder(self.classes)
        self._absolute_folder = folder.absolute()

    def class_name(self, index: int) -> str:
        return self.classes[index] if index >= 0 else "none of the classes"

    def listed_path(self, image: int) -> str:
        """The image's path in `review.csv`."""
        return review.listed_path(self.names[image], self.summary.inputs["images"])

    def image_at(self, path: str) -> int | None:
        """The image that a row of `review.csv` names, if it is one of the run's."""
        return self._images_by_path.get(self._normalised(path))

    def sheet(self) -> review.Sheet:
        """`review.csv` as it is on the disk now."""
        file = self.folder / REVIEW
        if not file.is_file():
            raise InputError(
                f"{self.folder} has no {REVIEW}. `check {self.folder} --more {review.FIRST_DRAW}` writes one."
            )
        return review.Sheet(file, file.read_bytes())

    def is_blank(self, label: str) -> bool:
        """Whether a cell of `review.csv` gives no answer, as an empty one or `?` does."""
        return class_key(label) in CANNOT_TELL and not self.finder.matches(label)

    def picture(self, image: int, smallest_side: int | None = None) -> Image.Image | None:
        """The image, or None if it has moved or changed since the run, or is a dataset's item with no file.

        With `smallest_side`, a large JPEG is decoded at a lower resolution, which is several times faster.
        """
        try:
            file = image_named(str(self._absolute_folder / self.listed_path(image)))
            with (
                warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
                content_of(file) as content,
            ):
                file_digest = hashlib.file_digest(content, "sha256").digest()
                with decoded(content) as picture:
                    # The picture of a dataset's item carries the digest of the item itself.
                    digest = bytes.fromhex(picture.info.get(ITEM_DIGEST, "")) or file_digest
                    if not digest.startswith(self.analysis["digests"][image].tobytes()):
                        return None
                    if smallest_side:
                        picture.draft(None, (smallest_side, smallest_side))
                    return as_shown(picture)
        except (OSError, ValueError):
            return None

    @cached_property
    def _images_by_path(self) -> dict[str, int]:
        # Later entries win, so an image that the data lists twice is known by the copy that is drawn first.
        images = [*range(len(self.names)), *self.suggested, *reversed(self.review_order)]
        return {self._normalised(self.listed_path(image)): image for image in images}

    def _normalised(self, path: str) -> str:
        return os.path.normpath(self._absolute_folder / path.replace("\\", "/"))
