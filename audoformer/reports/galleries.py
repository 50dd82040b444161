"""The pictures in an adaptation's report."""

import base64
import io
from collections.abc import Collection, Iterable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from audoformer.reports.stored_run import StoredRun

_GALLERY_SIZE = 12
_ATTENTION_MAPS = 4
_MOST_TO_LABEL = 300
_THUMBNAIL_SIDE = 160
_LABELLING_SIDE = 224


class Card(NamedTuple):
    """One image in a gallery."""

    source: str | None
    """The picture as a data URL, or None if it can no longer be opened."""
    name: str
    before: str
    after: str
    confidence: float | None
    truth: str | None


class Question(NamedTuple):
    """An image for the user to label."""

    source: str | None
    name: str
    line: int
    """Its line in `review.csv`."""
    answers: list[str]
    """The two models' classes, in the order of the alphabet."""


def unlabelled_rows(run: StoredRun) -> dict[int, int]:
    """The changed images that `review.csv` lists without a label, each with its line."""
    lines: dict[int, int] = {}
    for row in run.sheet().listing.rows:
        image = run.image_at(row.path)
        if image is not None and run.before[image] != run.after[image] and not row.label:
            lines.setdefault(image, row.line)
    return lines


def questions(run: StoredRun, lines: dict[int, int]) -> list[Question]:
    """The images of `unlabelled_rows`, without a hint of which model gave which answer."""
    found = []
    for image, line in islice(lines.items(), _MOST_TO_LABEL):
        source = _data_url(run.picture(image, _LABELLING_SIDE), _LABELLING_SIDE)
        answers = sorted([run.class_name(run.before[image]), run.class_name(run.after[image])])
        found.append(Question(source, Path(run.names[image]).name, line, answers))
    return found


class Galleries:
    """The galleries that show predictions."""

    def __init__(self, run: StoredRun, hidden: Collection[int]) -> None:
        """The `hidden` images are still to be labelled, so their new class must not be given away."""
        self._run = run
        self._hidden = hidden

    def changed(self) -> list[Card]:
        """A random sample, from the end of the draw, which `review` reaches last."""
        return self._gallery(reversed(self._run.review_order))

    def least_certain(self) -> list[Card]:
        order = self._run.analysis["confidence_after"].argsort(kind="stable")
        return self._gallery(order[self._run.after[order] >= 0])

    def unknown(self) -> list[Card]:
        """Of the images that got no class, those least like any."""
        if "unknown_scores" not in self._run.analysis:
            return []
        order = (-self._run.analysis["unknown_scores"]).argsort(kind="stable")
        return self._gallery(order[self._run.after[order] < 0])

    def attention(self) -> list[Card]:
        """Where the model looks in a few random images. Only a Vision Transformer has such maps."""
        run = self._run
        if "attention_decay" not in run.config["architecture"].get("backbone", run.config["architecture"]):
            return []
        # These import timm, which takes longer than all the rest of a report.
        from audoformer.reports.saliency import attention_overlays
        from audoformer.runs.storage import load_model

        pictures = {}
        for image in self._first_shown(run.analysis["sampled"], _ATTENTION_MAPS):
            picture = run.picture(image)
            if picture:
                pictures[image] = picture
        if not pictures:
            return []
        model, _ = load_model(run.folder)
        model.requires_grad_(False)
        overlays = attention_overlays(model, list(pictures.values()), _THUMBNAIL_SIDE)
        return [self._card(image, overlay) for image, overlay in zip(pictures, overlays, strict=True)]

    def _first_shown(self, images: Iterable[int], count: int) -> Iterable[int]:
        return islice((image for image in images if image not in self._hidden), count)

    def _gallery(self, images: Iterable[int]) -> list[Card]:
        shown = self._first_shown(images, _GALLERY_SIZE)
        return [self._card(image, self._run.picture(image, _THUMBNAIL_SIDE)) for image in shown]

    def _card(self, image: int, picture: Image.Image | None) -> Card:
        run = self._run
        return Card(
            source=_data_url(picture, _THUMBNAIL_SIDE),
            name=Path(run.names[image]).name,
            before=run.class_name(run.before[image]),
            after=run.class_name(run.after[image]),
            confidence=float(run.analysis["confidence_after"][image]) if run.after[image] >= 0 else None,
            truth=run.classes[run.labels[image]] if run.labels[image] >= 0 else None,
        )


def _data_url(picture: Image.Image | None, side: int) -> str | None:
    if picture is None:
        return None
    picture.thumbnail((side, side))
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
