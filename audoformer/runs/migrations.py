"""The format's version, and how what an earlier version stored becomes today's form."""

import copy
import hashlib
import io
import json
import re
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from audoformer.core.outputs import Outputs
from audoformer.data.datasets import pixel_digest
from audoformer.errors import InputError
from audoformer.models.libraries.vit_conversion import antialiases_positions
from audoformer.models.network import AudoFormer
from audoformer.settings import SETTINGS

FORMAT_VERSION = 3
_ADDED_SETTINGS = ("mean", "std", "guide", "prompt", "labels", "unknown", "resize")
"""Since version 1."""
_FORMER_DEFAULTS = {"beta": 0.1, "epochs": 2, "lr": 0.01}
"""A run that began with one of these keeps it when it is resumed, since its command need not name it."""


def require_known_format(content: Mapping[str, Any]) -> None:
    if content["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"its format is version {content['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade AudoFormer."
        )


class Beginning(NamedTuple):
    """Work that began in an older format keeps to that format's ways when it is resumed."""

    inputs: Mapping[str, Any]
    """What it stored of its inputs; empty for new work."""

    @property
    def version(self) -> int:
        return int(self.inputs.get("began_as", 1)) if self.inputs else FORMAT_VERSION

    @property
    def former_defaults(self) -> dict[str, Any]:
        former = _FORMER_DEFAULTS if self.version < 3 else {}
        return {name: value for name, value in former.items() if self.inputs.get(name) == value}

    @property
    def always_has_adm(self) -> bool:
        """Version 1 gave every model one, which its digest covered and its checkpoints hold."""
        return self.version == 1

    def can_compare(self, model: AudoFormer, adm_was_added: bool) -> bool:
        """Whether the stored digest covered the same tensors as this model's does."""
        if self.always_has_adm and (model.adm is None or adm_was_added):
            return False
        # Before version 3, a head that is followed by a temperature was taken out of its module.
        return self.version > 2 or not any("product" in head for head in getattr(model.backbone, "heads", ()))

    def digest_of(self, picture: Image.Image) -> bytes:
        """Of a dataset's image. A checkpoint has its rows in the digests' order."""
        if self.version > 1:
            return pixel_digest(picture)
        picture.save(buffer := io.BytesIO(), "PNG", compress_level=1)
        return hashlib.sha256(buffer.getvalue()).digest()


def naming_inputs(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Those that name an experiment's folder, as in version 1, so that its runs are still found."""
    named = {name: value for name, value in inputs.items() if value or name not in _ADDED_SETTINGS}
    return named | ({"adm": True} if named.get("adm", True) is None else {})


def upgraded_analysis(stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Version 1 took no labels, and drew no images for review. Version 2 suggested none."""
    changed = stored["predicted_before"] != stored["predicted_after"]
    order = np.random.default_rng(0).permutation(np.flatnonzero(changed))
    absent = dict.fromkeys(("suggested", "likely_rows", "likely_classes"), order[:0])
    absent |= {"trained_on": np.zeros_like(changed), "working_folder": np.zeros(0, np.uint8)}
    absent["digests"] = np.zeros((len(changed), 0), np.uint8)
    return {"review_order": order, **absent, **stored}


def upgraded_config(config: dict[str, Any]) -> dict[str, Any]:
    """A model's `config.json`. Version 1 knew only timm's ViTs."""
    require_known_format(config)
    if config["format_version"] == 1:
        stored = config["architecture"]
        vit = {key: stored[key] for key in ("arguments", "pooling", "attention_decay")}
        stored["backbone"] = {"library": "timm", "name": stored["timm_name"], **vit}
        stored["neck"] = config["origin"] is None
    # Not stored at first. A run that `source` trained does not say which library its backbone came from.
    original = (config["origin"] or {}).get("config")
    config["architecture"]["backbone"].setdefault(
        "antialias", not original or antialiases_positions(original)
    )
    return config


def upgraded_inputs(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """A run that knew nothing of a setting ran as its default does."""
    return {name: SETTINGS[name].default for name in _ADDED_SETTINGS} | dict(inputs)


def upgraded_lineage(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.replace("memory.lots", "memory.keys"): tensor for name, tensor in tensors.items()}


def upgraded_checkpoint(state: Mapping[str, Tensor], version: int) -> dict[str, Tensor]:
    """Up to version 2, each built-in method listed its tensors by name, with the bank among them."""
    if version > 2:
        return dict(state)
    upgraded = {}
    for name, tensor in state.items():
        # In version 1, zeros stood for an ADM that had not run.
        if version == 1 and re.search(r"/aux_\w+$", name) and not tensor.any():
            continue
        if re.match(r"method/(labelling|anchor|first_logits|settled|shares|class_prior)", name):
            continue  # the labelling is made again from the images
        name = re.sub(r"^method/banks/", "bank/", re.sub(r"/tokens$", "/embeddings", name))
        upgraded[re.sub(r"^method/", "earlier_method/", name)] = tensor
    return upgraded


def upgraded_attributes(
    stored: Mapping[str, Any],
    started: Mapping[str, Any],
    made: Sequence[Any],
    refill: Callable[[Any, Any], Any],
) -> Mapping[str, Any]:
    """A method's attributes, from a checkpoint of version 1 or 2. Those of a user's method had a JSON layout.

    `started` has them as `start` leaves them, and `made` its objects, which `refill` gives their state.
    """
    if "attributes" not in stored:
        return stored
    tensors, made = stored["attributes"], [part for part in made if isinstance(part, Tensor)]
    sequences: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "Size": torch.Size}
    sequences["Outputs"] = Outputs._make

    def value_of(layout: list[Any], now: Any = None) -> Any:
        match layout:
            case "plain", value:
                return value
            case "tensor", key:
                return tensors[key]
            case "host" | "array" as kind, key:
                return tensors[key].cpu() if kind == "host" else tensors[key].cpu().numpy()[()]
            case "in place", (place, key):
                return refill(made[place], tensors[key])
            case "dict" | "special dict", items:
                before = now if isinstance(now, dict) else {}
                (filled := copy.copy(before)).clear()  # a defaultdict stays one
                for key, part in ((value_of(key), part) for key, part in items):
                    filled[key] = value_of(
                        part, before[key] if isinstance(before, defaultdict) else before.get(key)
                    )
                return filled
            case "deque", (items, most):
                return deque(value_of(items), most)
            case kind, items if kind in sequences:
                earlier = iter(now if isinstance(now, list | tuple) else ())
                return sequences[kind]([value_of(part, next(earlier, None)) for part in items])
        kind, content = layout
        if now is None:
            raise InputError("Cannot resume: the method holds an object that its `start` does not make.")
        if kind == "made":
            return now
        return refill(now, tensors[content] if kind == "parameter" else kind == "state" and value_of(content))

    layouts = json.loads(tensors["layout"].cpu().numpy().tobytes())
    return {name: value_of(layout, started.get(name)) for name, layout in layouts.items()}
