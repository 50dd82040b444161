"""The stored form of an `Adapter`, for `save`, `load` and pickling.

It is a safetensors file, so reading it runs no code. Each tensor is named `GROUP.FIELD`, after the fields of
the classes in `adapter_state`. All that is not a tensor is JSON, in the bytes of the tensor `description`.
"""

import json
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from audoformer.core.adapter_state import AdapterState, Results
from audoformer.core.evidence import Evidence
from audoformer.core.head import HeadUpdate
from audoformer.core.later_images import GuideHead
from audoformer.core.memory import Memory
from audoformer.core.sample import Options
from audoformer.core.suggestions import Pool
from audoformer.core.unknown import Detector
from audoformer.errors import InputError, first_line, naming

VERSION = 1

Parameters = dict[str, Any]
_Groups = dict[str, dict[str, Any]]
"""Named groups of fields, each of which is a tensor or can be written as JSON."""


def write(path: Path, parameters: Parameters, state: AdapterState | None) -> None:
    """Write the file whole or not at all, so that a failure leaves any earlier one intact."""
    content = to_bytes(parameters, state)
    target = path.resolve()
    partial = target.parent / f".adapter-{uuid.uuid4().hex}.partial"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            if target.exists():
                partial.chmod(target.stat().st_mode)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def read(path: Path) -> tuple[Parameters, AdapterState | None]:
    with naming(f"Cannot read {path}"):
        try:
            content = path.read_bytes()
        except OSError as error:
            raise InputError(f"{error.strerror}.") from error
        return from_bytes(content)


def to_bytes(parameters: Parameters, state: AdapterState | None) -> bytes:
    tensors = {}
    plain: _Groups = {}
    for group, fields in (_as_groups(state) if state else {}).items():
        plain[group] = {}
        for field, value in fields.items():
            if isinstance(value, Tensor):
                # safetensors refuses tensors that share memory.
                tensors[f"{group}.{field}"] = value.to("cpu", copy=True).contiguous()
            else:
                plain[group][field] = value
    description = json.dumps({"adapter_version": VERSION, "parameters": parameters, "groups": plain})
    tensors["description"] = torch.frombuffer(bytearray(description.encode()), dtype=torch.uint8)
    return safetensors.torch.save(tensors)


def from_bytes(content: bytes) -> tuple[Parameters, AdapterState | None]:
    """The constructor's arguments and, if the adapter was fitted, its state on the CPU."""
    try:
        tensors = safetensors.torch.load(content)
        description = json.loads(tensors.pop("description").numpy().tobytes())
        version = description["adapter_version"]
        if version <= VERSION:
            groups = description["groups"]
            for name, tensor in tensors.items():
                group, field = name.split(".")
                groups[group][field] = tensor
            return dict(description["parameters"]), _from_groups(groups) if groups else None
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"it is damaged, or is not a file that `Adapter.save` wrote ({first_line(error)})."
        ) from error
    raise InputError(
        f"its format is version {version}, and this release reads up to {VERSION}. Upgrade AudoFormer."
    )


def _as_groups(state: AdapterState) -> _Groups:
    groups = {
        "options": state.options._asdict(),
        "evidence": state.memory.evidence._asdict(),
        "memory": {"keys": state.memory.keys, "seen": state.memory.seen},
        "last_batch": {"unlabelled": state.unlabelled, "gives_tensors": state.gives_tensors},
    }
    results = state.results
    if results is None:
        return groups
    groups["head"] = results.head._asdict()
    groups["pool"] = results.pool._asdict()
    groups["results"] = {
        "probs": results.probs,
        "unknown_scores": results.unknown_scores,
        "labels": results.labels,
        "health": results.health,
    }
    if results.detector:
        groups["detector"] = results.detector._asdict()
    if results.guide_head:
        guide = results.guide_head
        groups["guide"] = {"directions": guide.directions, "model_weight": guide.model_weight}
        groups["guide_head"] = guide.head._asdict()
    return groups


def _from_groups(groups: Mapping[str, Mapping[str, Any]]) -> AdapterState:
    state = AdapterState(
        options=Options(**groups["options"]),
        memory=Memory(Evidence(**groups["evidence"]), **groups["memory"]),
        unlabelled=groups["last_batch"]["unlabelled"],
        gives_tensors=groups["last_batch"]["gives_tensors"],
    )
    if "results" not in groups:
        return state
    guide_head = None
    if "guide" in groups:
        guide_head = GuideHead(head=HeadUpdate(**groups["guide_head"]), **groups["guide"])
    state.results = Results(
        head=HeadUpdate(**groups["head"]),
        guide_head=guide_head,
        detector=Detector(**groups["detector"]) if "detector" in groups else None,
        pool=Pool(**groups["pool"]),
        **groups["results"],
    )
    return state
