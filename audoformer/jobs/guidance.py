"""A run's guide, asked again about new images."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from audoformer.core.evidence import Evidence, unlabelled
from audoformer.errors import InputError
from audoformer.models.encoder import Encoder
from audoformer.models.fingerprint import fingerprint
from audoformer.models.libraries.guides import open_guide
from audoformer.runs.lineage import Lineage


class RunGuide(NamedTuple):
    encoder: Encoder
    combine: Callable[[Tensor, Tensor], Tensor]
    """From the adapted model's logits and the guide's embeddings, to the logits of both together."""


def guide_of_run(lineage: Lineage, classes: list[str], device: torch.device) -> RunGuide:
    stored = lineage.guide
    if stored is None:
        raise InputError(
            "--with-guide needs a run of format version 3 or later that was adapted with --guide, "
            "with its classes and its image size."
        )
    guide = open_guide(stored.place, classes, lineage.settings["prompt"], device, stored.prompts)
    if stored.fingerprint and not stored.fingerprint.same_encoder(fingerprint(guide.encoder)):
        raise InputError(
            f"The guide '{stored.place}' is no longer the model that this run was adapted with. "
            "Put that model back, adapt again, or leave out --with-guide."
        )
    if guide.texts is not None:
        guide = guide._replace(texts=guide.texts.to(device))
    head = stored.head._replace(
        directions=stored.head.directions.to(device), head=stored.head.head.to(device)
    )

    def combine(logits: Tensor, embeddings: Tensor) -> Tensor:
        evidence = Evidence(logits, logits, unlabelled(logits), **guide.evidence(embeddings))
        return head.combined(logits, evidence)

    return RunGuide(guide.encoder, combine)
