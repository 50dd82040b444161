"""A run's guide, asked again about new images."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from audoformer.core.evidence import Evidence, unlabelled
from audoformer.errors import InputError
from audoformer.models.libraries.guides import open_guide
from audoformer.models.network import AudoFormer
from audoformer.runs.lineage import Lineage


class RunGuide(NamedTuple):
    network: AudoFormer
    combine: Callable[[Tensor, Tensor], Tensor]
    """From the adapted model's logits and the guide's embeddings, to the logits of both together."""


def guide_of_run(lineage: Lineage, classes: list[str], device: torch.device) -> RunGuide:
    if (head := lineage.guide_head) is None:
        raise InputError(
            "--with-guide needs a run of format version 3 or later that was adapted with --guide, "
            "with its classes and its image size."
        )
    guide = open_guide(lineage.settings["guide"], classes, lineage.settings["prompt"])
    guide = guide._replace(texts=None if guide.texts is None else guide.texts.to(device))
    head = head._replace(directions=head.directions.to(device), head=head.head.to(device))

    def combine(logits: Tensor, embeddings: Tensor) -> Tensor:
        return head.combined(
            logits, Evidence(logits, logits, unlabelled(logits), **guide.evidence(embeddings))
        )

    return RunGuide(guide.network, combine)
