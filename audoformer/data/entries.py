"""A listed image, and the rules for the names of images, splits and classes."""

import functools
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from audoformer.data.sources import File

MAX_IMAGES = 5_000_000
# Pillow only identifies these, or runs an outside program for them.
_UNREAD_FORMATS = ("BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF")
Image.preinit()  # the common formats, which are then tried first
Image.init()
FORMATS = tuple(name for name in Image.ID if name not in _UNREAD_FORMATS)
_SUFFIXES = [suffix[1:] for suffix, name in Image.registered_extensions().items() if name in FORMATS]
# HEIC cannot be decoded. It is listed so that a phone's photographs are named, not silently left out.
IMAGE_SUFFIX = rf"\.(?:{'|'.join(_SUFFIXES)}|mpo|avif|hei[cf])"
_IMAGE_NAME = re.compile(IMAGE_SUFFIX + "$", re.IGNORECASE)
BESIDE_IMAGES = (
    *("metadata.csv", "metadata.jsonl", "metadata.parquet"),
    *("_classes.csv", "_annotations.coco.json", "annotations.xml"),
)
"""Hugging Face's, Roboflow's and CVAT's names for the file that labels a folder."""

_SPLIT_WORD = re.compile(
    r"(trainval|train|test|val|eval|dev)(ing|id|idation|uation)?(set|data|image|img|label|list|file)?s?"
)
_SPLIT_SYNONYMS = {"dev": ("val",), "eval": ("val", "test"), "trainval": ("train", "val")}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


class Entry(NamedTuple):
    """An image that a folder, an archive or a list holds, with its label."""

    path: File
    label: str | int | None
    """A class name, an index into the model's classes, or nothing."""
    listed_at: tuple[Path, int] | None = None
    """The list file that names the image, and the line in it."""

    @property
    def origin(self) -> str:
        """Where the label was found, for a message."""
        if self.listed_at is None:
            return str(self.path)
        file, line = self.listed_at
        return f"{file}, line {line}"

    @property
    def place(self) -> Path:
        """The part of the path whose folders may name a class: for a member, its path inside the archive."""
        if isinstance(self.path, Path):
            return self.path
        return Path(str(self.path).removeprefix(str(self.path.archive)))


def is_image_name(name: str) -> bool:
    return _IMAGE_NAME.search(name) is not None


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


@functools.lru_cache(maxsize=1024)
def splits_in(name: str) -> frozenset[str]:
    """Which of the splits "train", "val" and "test" a name mentions.

    `trainLabels.csv`, `training_set` and `seg_train2` all mention "train". `valley` mentions none.
    """
    splits: set[str] = set()
    for word in _WORD.findall(name):
        match = _SPLIT_WORD.fullmatch(word.lower())
        if match:
            splits.update(_SPLIT_SYNONYMS.get(match[1], [match[1]]))
    return frozenset(splits)


def class_key(name: str) -> str:
    """What two spellings of one class share: `Back Pack` and `back_pack` have the same key."""
    text = unicodedata.normalize("NFKC", name).casefold().strip()
    # A separator between digits counts, so that `1-2` is not `12`.
    text = re.sub(r"(?<=\d)([\s_]+|-)(?=\d)", "~", text)
    # Spaces, underscores and hyphens between words do not. A sign stays, so that `A-` is not `A`.
    return re.sub(r"(?<=[^\W_])-(?=[^\W_])|[\s_]+-[\s_]+|(?<=.)[\s_]+", "", text)
