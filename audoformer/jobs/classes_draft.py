"""A draft of a --classes file, where a head has far more classes than the images show."""

import re
from pathlib import Path

from torch import Tensor

from audoformer.core.judge import effective_classes
from audoformer.reporting import Reporter
from audoformer.runs.names import CLASSES_DRAFT

# A head this large, of which the predictions use so small a share, was made for more than these images.
_LARGE_HEAD = 100
_SMALL_SHARE = 0.25


def suggest_classes(
    classes: list[str], predicted: Tensor, folder: Path, reporter: Reporter
) -> dict[str, bytes]:
    """The draft, as a file for the run's `folder`, if the model's `predicted` classes call for one."""
    counts = predicted.bincount()
    if len(classes) < _LARGE_HEAD or effective_classes(counts) > _SMALL_SHARE * len(classes):
        return {}
    used = counts.argsort(descending=True, stable=True)[: int((counts > 0).sum())].tolist()
    reporter.warn(
        f"The model has {len(classes):,} classes, and gives these images only {len(used):,} "
        "of them. It adapts "
        f"far better when narrowed to those that occur: edit {folder / CLASSES_DRAFT}, and "
        "give it as --classes."
    )
    lines = [
        "# A draft, from the model's own predictions. Remove the classes that are wrong, and add any missing."
    ]
    for rank, at in enumerate(used):
        name = " ".join(classes[at].split())
        plain = name == classes[at] and not re.search(r"[:=#]|^\d+$|^[\"']", name)
        line = f"{name} # {counts[at]}" if plain else f"{at} # {counts[at]}, {name.replace('#', '')}"
        lines.append(line if counts[at] > 1 or rank < 2 else f"# {line}")
    # An earlier draft may have been edited.
    return {} if (folder / CLASSES_DRAFT).exists() else {CLASSES_DRAFT: "\n".join([*lines, ""]).encode()}
