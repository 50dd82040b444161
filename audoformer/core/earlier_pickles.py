"""Opens an `Adapter` that release 0.1.0 or 0.2.0 pickled.

Those releases pickled the adapter's attributes as they stood, so their pickles name internal classes. Each
such class that has since gone gets a stand-in here, and what it held is converted to today's state.
"""

import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Any, Self

import torch
import torch.nn.functional as F

from audoformer.core.adapter_state import AdapterState, Results
from audoformer.core.evidence import NO_LABEL, Evidence
from audoformer.core.memory import Memory
from audoformer.core.sample import Options
from audoformer.core.suggestions import Pool

_FORMER_CLASSES = {
    "adapter": ["_Fit"],
    "copies": ["GraphCache"],
    "fitter": ["Findings", "Fitter"],
    "features": ["Problem"],
    "head": ["Anchor"],
    "space": ["Space"],
}
"""By their module in `audoformer.core`."""


class _StandIn(tuple[Any, ...]):
    """Takes the fields of a pickled named tuple, or the attributes of any other object."""

    def __new__(cls, *fields: Any) -> Self:
        return super().__new__(cls, fields)


def register_former_classes() -> None:
    """Put a stand-in wherever `pickle` will look for a former class."""
    for short_name, class_names in _FORMER_CLASSES.items():
        name = f"audoformer.core.{short_name}"
        if name not in sys.modules and importlib.util.find_spec(name) is None:
            sys.modules[name] = ModuleType(name)
        for class_name in class_names:
            setattr(importlib.import_module(name), class_name, _StandIn)


def take_state(attributes: dict[str, Any]) -> AdapterState | None:
    """Remove the private attributes from those of an earlier pickle, and return the state that they held."""
    if "_rows" in attributes:
        names = ["_rows", "_last_count", "_fitter", "_fit", "_gives_tensors"]
        return _from_release_1({name: attributes.pop(name, None) for name in names})
    names = ["_memory", "_unlabelled", "_options", "_health", "_fit", "_gives_tensors"]
    return _from_release_2({name: attributes.pop(name, None) for name in names})


def _from_release_1(old: dict[str, Any]) -> AdapterState | None:
    rows, fitter = old["_rows"], old["_fitter"]
    if rows is None:
        return None
    evidence = Evidence(**{name: rows[name] for name in Evidence._fields if name in rows})
    count, classes = evidence.logits.shape
    device = evidence.logits.device

    prior = None
    if isinstance(fitter.class_shares, torch.Tensor):
        prior = F.normalize(fitter.class_shares.float(), p=1, dim=0).to(device)
    elif fitter.class_shares == "equal":
        prior = torch.full((classes,), 1 / classes, device=device)
    options = Options(prior, fitter.unknown, fitter.seed, fitter.neighbours, "auto")
    memory = Memory(evidence, rows["lots"], int(rows["seen"]))
    unlabelled = evidence.labels[-old["_last_count"] :] == NO_LABEL
    state = AdapterState(options, memory, unlabelled, old["_gives_tensors"])
    if old["_fit"] is None:
        return state

    head, probs, findings = old["_fit"]
    labels, unknown_scores, health, _, detector, _ = findings
    health["evidence"]["guide_agreement"] = None
    # That release had no `suggest`. If its memory has dropped rows, the others' places are not known, so the
    # pool is empty and the suggestions are random.
    pooled = torch.arange(count, device=device)
    if count < len(labels):
        pooled = pooled[:0]
        state.unlabelled = torch.ones(old["_last_count"], dtype=torch.bool, device=device)
    points = F.normalize(evidence.embeddings - evidence.embeddings.mean(dim=0))
    pool = Pool(points[pooled], evidence.labels[pooled] >= 0, pooled, pooled)
    state.results = Results(head, None, detector, probs, unknown_scores, labels, pool, health)
    return state


def _from_release_2(old: dict[str, Any]) -> AdapterState | None:
    if old["_memory"] is None:
        return None
    options = old["_options"]._replace(knn="auto")
    state = AdapterState(options, old["_memory"], old["_unlabelled"], old["_gives_tensors"])
    if old["_fit"] is None:
        return state

    sample, head, _, guide_head, detector, probs, unknown_scores, labels, _ = old["_fit"]
    spaces = sample.problem[0]
    pool = Pool(F.normalize(spaces[0].coordinates), sample.evidence.labels >= 0, sample.rows, sample.nodes)
    detector = detector if options.unknown else None
    state.results = Results(head, guide_head, detector, probs, unknown_scores, labels, pool, old["_health"])
    return state
