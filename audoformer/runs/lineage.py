"""Where an adapted model came from, and what its run keeps for later runs and later images."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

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
from audoformer.models.fingerprint import Fingerprint, fingerprint
from audoformer.models.network import AudoFormer
from audoformer.runs.migrations import upgraded_lineage
from audoformer.runs.names import LINEAGE
from audoformer.runs.storage import tensor_bytes, under

_DIGEST_BYTES = 32


class StoredGuide(NamedTuple):
    """A run's guide, and the head that was fitted on it."""

    head: GuideHead
    place: str
    """An absolute path, or a name on the hub."""
    prompts: list[str]
    """What it was asked, one for each class. A plain encoder was asked nothing."""
    fingerprint: Fingerprint | None
    """Runs from before format version 4 have none."""


class Lineage:
    """What a model's run has stored. A model that came from no run has an empty lineage.

    All that was computed from the run's model is left out unless `model` is still that very model, with the
    same classes and the same pixels.
    """

    def __init__(self, model: AudoFormer, given_as: Any, known: Fingerprint | None = None) -> None:
        """`given_as` is what the user gave as the model, and `known` its fingerprint, if that is at hand."""
        self.name = str(given_as) if is_location(given_as) else type(given_as).__name__
        self.original: dict[str, str] | None = None
        """The name and digest of the chain's first model, if that is not this one."""
        self.settings: dict[str, Any] = {}
        self._tensors: dict[str, Tensor] = {}
        self._facts: dict[str, Any] = {}
        run = model.run
        if run is None:
            return
        if not is_location(given_as):
            self.name = run.name
        if run.lineage is None:
            return
        try:
            tensors, facts = upgraded_lineage(load(run.lineage), run.config)
        except SafetensorError as error:
            raise InputError(f"Cannot read {run.folder / LINEAGE}: it is damaged ({error}).") from error
        self.original = (run.config["lineage"] or {}).get("original")
        self.settings = run.config["settings"]
        if _is_the_runs_model(model, known, run.config, facts):
            self._tensors, self._facts = tensors, facts
        elif "labelled" in tensors:
            self._tensors = {"labelled": tensors["labelled"]}

    def described(self, digest: str) -> dict[str, Any]:
        """The `lineage` in the `config.json` of a run that starts from this model, with this `digest`."""
        parent = {"name": self.name, "digest": digest}
        return {"parent": parent, "original": self.original or parent}

    @property
    def memory(self) -> Memory | None:
        """A sample of the images that the chain was adapted to, as this model's backbone embeds them."""
        rows = under("memory", self._tensors)
        if not rows:
            return None
        evidence = Evidence(rows["embeddings"], rows["logits"], rows["labels"])
        return Memory(evidence, rows["keys"], int(rows["seen"]))

    @property
    def class_statistics(self) -> ClassStatistics | None:
        """What a source run keeps of its images."""
        parts = under("source", self._tensors)
        return ClassStatistics(**parts) if parts else None

    @property
    def guide(self) -> StoredGuide | None:
        parts = under("guide", self._tensors)
        if not parts:
            return None
        scale, model_weight = parts["factors"].tolist()
        head = GuideHead(parts["directions"], HeadUpdate(parts["weight"], parts["bias"], scale), model_weight)
        facts = self._facts["guide"]
        known = facts["fingerprint"] and Fingerprint.from_json(facts["fingerprint"])
        return StoredGuide(head, facts["place"], facts["prompts"], known)

    def were_labelled(self, digests: Sequence[bytes]) -> Tensor:
        """Which of these images an earlier run of the chain was given the label of."""
        labelled = {bytes(row) for row in self._labelled.tolist()}
        return torch.tensor([digest in labelled for digest in digests])

    def next_file(
        self, model: Fingerprint, memory: Memory, guide: StoredGuide | None, labelled: list[bytes]
    ) -> dict[str, bytes]:
        """The file of a run that adapted this model into `model`, given the labels of the `labelled`."""
        digests = torch.tensor([list(digest) for digest in labelled], dtype=torch.uint8)
        tensors = {
            "memory.embeddings": memory.evidence.embeddings,
            "memory.logits": memory.evidence.logits,
            "memory.labels": memory.evidence.labels,
            "memory.keys": memory.keys,
            "memory.seen": torch.tensor(memory.seen),
            "labelled": torch.cat([self._labelled, digests.view(-1, _DIGEST_BYTES)]).unique(dim=0),
        }
        facts: dict[str, Any] = {"model": model.to_json()}
        if guide:
            tensors["guide.directions"] = guide.head.directions
            tensors["guide.weight"] = guide.head.head.weight
            tensors["guide.bias"] = guide.head.head.bias
            tensors["guide.factors"] = torch.tensor([guide.head.head.scale, guide.head.model_weight])
            facts["guide"] = {
                "place": guide.place,
                "prompts": guide.prompts,
                "fingerprint": guide.fingerprint and guide.fingerprint.to_json(),
            }
        return _lineage_file(tensors, facts)

    @property
    def _labelled(self) -> Tensor:
        return self._tensors.get("labelled", torch.empty(0, _DIGEST_BYTES, dtype=torch.uint8))


def source_file(model: Fingerprint, statistics: ClassStatistics) -> dict[str, bytes]:
    """The file of a source run."""
    tensors = {f"source.{name}": part for name, part in statistics._asdict().items()}
    return _lineage_file(tensors, {"model": model.to_json()})


def _lineage_file(tensors: Mapping[str, Tensor], facts: Mapping[str, Any]) -> dict[str, bytes]:
    as_json = torch.frombuffer(bytearray(json.dumps(facts).encode()), dtype=torch.uint8)
    return {LINEAGE: tensor_bytes({**tensors, "facts": as_json})}


def _is_the_runs_model(
    model: AudoFormer, known: Fingerprint | None, config: Mapping[str, Any], facts: Mapping[str, Any]
) -> bool:
    preprocessing = json.loads(json.dumps(asdict(model.preprocessing)))
    if preprocessing != {"library": None} | config["preprocessing"] or model.classes != config["class_names"]:
        return False
    if facts["model"] is None:
        return True
    return Fingerprint.from_json(facts["model"]).same_model(known or fingerprint(model))
