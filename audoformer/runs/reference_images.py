"""What a run has kept of its images, for `monitor` to compare new ones with."""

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
from audoformer.runs.names import ANALYSIS


class ReferenceImages(NamedTuple):
    rows: Tensor | ClassStatistics
    space: Literal["embeddings", "features"]
    """Which of the model's outputs they are. A neck's features keep little but the class."""
    class_counts: Tensor
    """The last is of the images of no class."""
    description: str


def class_counts(labels: Tensor, classes: int) -> Tensor:
    return labels.where(labels >= 0, classes).bincount(minlength=classes + 1)


@torch.no_grad()
def reference_images(folder: Path, model: AudoFormer) -> ReferenceImages:
    summary, lineage = read_summary(folder), Lineage(model, folder)
    if summary.stage == "source":
        if (statistics := lineage.class_statistics) is None or not statistics.counts.any():
            raise InputError(
                f"{folder} has kept nothing to compare with: a source run needs format version 3 and three "
                "images of a class. Adapt it to images that it does well on, and monitor that run."
            )
        counts = torch.cat([statistics.counts, torch.tensor([0])])
        return ReferenceImages(
            statistics, "embeddings", counts, f"the run's {summary.images:,} source images"
        )
    try:
        stored = load((folder / ANALYSIS).read_bytes())
        features, labels = stored["features_after"].float(), stored["predicted_after"]
    except (OSError, KeyError, SafetensorError) as error:
        raise InputError(f"Cannot read {folder / ANALYSIS}: it is missing or damaged ({error}).") from error
    description = f"the {summary.images:,} images that the run was adapted to"
    counts, memory = class_counts(labels, len(model.classes)), lineage.memory
    earlier = memory.seen - summary.images if memory else 0
    # After fine-tuning, the earlier runs' embeddings are another backbone's.
    is_current = summary.kept in ("head", "original") or (summary.kept and not earlier)
    if not (memory and is_current):
        apart = ", but not those of the runs before it" * (earlier > 0)
        return ReferenceImages(features, "features", counts, description + apart)
    description += f", and the {earlier:,} of the runs before it" * (earlier > 0)
    space: Literal["embeddings", "features"] = "embeddings" if reachable_logits(model) is None else "features"
    return ReferenceImages(memory.evidence.embeddings, space, counts, description)
