"""Where an adapted model came from, and what its run keeps for later runs and later images."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from audoformer.core.drift import ClassStatistics
from audoformer.core.evidence import Evidence
from audoformer.core.head import HeadUpdate
from audoformer.core.later_images import GuideHead
from audoformer.core.memory import Memory
from audoformer.data.image_set import is_location
from audoformer.errors import InputError
from audoformer.models.network import AudoFormer
from audoformer.runs.migrations import upgraded_lineage
from audoformer.runs.names import LINEAGE
from audoformer.runs.opening import run_folder
from audoformer.runs.storage import CONFIG, tensor_bytes, under


def source_file(statistics: ClassStatistics) -> dict[str, bytes]:
    return {LINEAGE: tensor_bytes({f"source.{name}": part for name, part in statistics._asdict().items()})}


class Lineage:
    def __init__(self, model: AudoFormer, given_as: Any) -> None:
        """Of a `model` that was opened from `given_as`. With other classes or pixels, most of it is void."""
        self.name = str(given_as) if is_location(given_as) else type(given_as).__name__
        self.original: dict[str, str] | None = None
        """The name and digest of the chain's first model, if that is not this one."""
        self.settings: dict[str, Any] = {}
        self._stored: dict[str, Tensor] = {}
        if (folder := run_folder(given_as)) and (folder / LINEAGE).exists():
            self._read(folder, model)

    def _read(self, folder: Path, model: AudoFormer) -> None:
        try:
            self._stored = upgraded_lineage(load((folder / LINEAGE).read_bytes()))
        except SafetensorError as error:
            raise InputError(f"Cannot read {folder / LINEAGE}: it is damaged ({error}).") from error
        config = json.loads((folder / CONFIG).read_bytes())
        self.original, self.settings = (config["lineage"] or {}).get("original"), config["settings"]
        how = json.loads(json.dumps(asdict(model.preprocessing)))
        if (how, model.classes) != ({"library": None} | config["preprocessing"], config["class_names"]):
            self._stored = {key: part for key, part in self._stored.items() if key == "labelled"}

    def described(self, digest: str) -> dict[str, Any]:
        """For the `config.json` of a run that starts from this model."""
        parent = {"name": self.name, "digest": digest}
        return {"parent": parent, "original": self.original or parent}

    @property
    def memory(self) -> Memory | None:
        """A sample of the images that the chain was adapted to."""
        if not (rows := under("memory", self._stored)):
            return None
        return Memory(
            Evidence(rows["embeddings"], rows["logits"], rows["labels"]), rows["keys"], int(rows["seen"])
        )

    @property
    def class_statistics(self) -> ClassStatistics | None:
        """Of a source run's images."""
        return ClassStatistics(**parts) if (parts := under("source", self._stored)) else None

    @property
    def guide_head(self) -> GuideHead | None:
        if not (parts := under("guide", self._stored)):
            return None
        scale, model_weight = parts["factors"].tolist()
        return GuideHead(parts["directions"], HeadUpdate(parts["weight"], parts["bias"], scale), model_weight)

    def were_labelled(self, digests: Sequence[bytes]) -> Tensor:
        """Which of these images an earlier run of the chain was given the label of."""
        labelled = set(map(bytes, self._stored.get("labelled", torch.empty(0, 32)).tolist()))
        return torch.tensor([digest in labelled for digest in digests])

    def next_file(self, memory: Memory, guide: GuideHead | None, labelled: list[bytes]) -> dict[str, bytes]:
        embeddings, logits, labels = memory.evidence[:3]
        rows = {"embeddings": embeddings, "logits": logits, "labels": labels, "keys": memory.keys}
        tensors = {
            f"memory.{name}": part for name, part in (rows | {"seen": torch.tensor(memory.seen)}).items()
        }
        digests = torch.tensor([list(digest) for digest in labelled], dtype=torch.uint8).view(-1, 32)
        tensors["labelled"] = torch.cat([self._stored.get("labelled", digests[:0]), digests]).unique(dim=0)
        if guide:
            factors = torch.tensor([guide.head.scale, guide.model_weight])
            tensors |= {
                "guide.directions": guide.directions,
                "guide.weight": guide.head.weight,
                "guide.bias": guide.head.bias,
                "guide.factors": factors,
            }
        return {LINEAGE: tensor_bytes(tensors)}
