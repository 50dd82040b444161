"""What a run has kept of its images, for `monitor` to compare new ones with."""

import json
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from audoformer.core.drift import ClassStatistics
from audoformer.errors import InputError
from audoformer.models.head_update import reachable_logits
from audoformer.models.network import AudoFormer
from audoformer.runs.folder import read_summary
from audoformer.runs.lineage import Lineage
from audoformer.runs.names import ANALYSIS, CONFIG


class ReferenceImages(NamedTuple):
    rows: Tensor | ClassStatistics
    space: Literal["embeddings", "features"]
    """Which of the model's outputs they are. The features, after a neck, keep little but the class."""
    class_counts: Tensor
    description: str


def class_counts(labels: Tensor, classes: int) -> Tensor:
    """How many images have each class and, last, how many have none."""
    return labels.where(labels >= 0, classes).bincount(minlength=classes + 1)


@torch.no_grad()
def reference_images(folder: Path, model: AudoFormer) -> ReferenceImages:
    """What the run in `folder` has kept. `model` is that run's model."""
    summary = read_summary(folder)
    lineage = Lineage(model, folder)
    if summary.stage == "source":
        statistics = lineage.class_statistics
        if statistics is None or not statistics.counts.any():
            raise InputError(
                f"{folder} has kept nothing to compare with: a source run needs format version 3 or later, "
                "and three images of a class. Adapt it to images that it does well on, and monitor that run."
            )
        counts = torch.cat([statistics.counts, torch.tensor([0])])
        description = f"the run's {summary.images:,} source images"
        return ReferenceImages(statistics, "embeddings", counts, description)

    try:
        analysis = load((folder / ANALYSIS).read_bytes())
        features = analysis["features_after"].float()
        counts = class_counts(analysis["predicted_after"], len(model.classes))
    except (OSError, KeyError, SafetensorError) as error:
        raise InputError(f"Cannot read {folder / ANALYSIS}: it is missing or damaged ({error}).") from error

    description = f"the {summary.images:,} images that the run was adapted to"
    # Formats 1 and 2 stored no `kept`, and their memory is of the model before its adaptation.
    memory = lineage.memory if summary.kept else None
    from_earlier_runs = memory.seen - summary.images if memory else 0
    if from_earlier_runs > 0:
        description += f", and the {from_earlier_runs:,} of the runs before it"
    elif _follows_another_run(folder):
        description += ", but not those of the runs before it"
    if memory is None:
        return ReferenceImages(features, "features", counts, description)

    # The memory holds what the head's fit read: the features, if a neck keeps the head from the embeddings.
    if reachable_logits(model) is None:
        return ReferenceImages(memory.evidence.embeddings, "embeddings", counts, description)
    return ReferenceImages(memory.evidence.embeddings, "features", counts, description)


def _follows_another_run(folder: Path) -> bool:
    lineage = json.loads((folder / CONFIG).read_bytes()).get("lineage")
    return bool(lineage) and lineage["parent"] != lineage["original"]
