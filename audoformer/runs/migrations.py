"""The format's version, and how what an earlier version stored becomes today's form."""

import hashlib
import io
import json
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image
from torch import Tensor

from audoformer.data.datasets import pixel_digest
from audoformer.errors import InputError
from audoformer.settings import PROMPT, SETTINGS

if TYPE_CHECKING:
    from audoformer.models.fingerprint import Fingerprint
    from audoformer.models.network import AudoFormer

FORMAT_VERSION = 4
_ADDED_SETTINGS = ("mean", "std", "guide", "prompt", "labels", "unknown", "resize")
"""The settings that version 1 did not have."""
_DEFAULTS_BEFORE_VERSION_3 = {"beta": 0.1, "epochs": 2, "lr": 0.01}


def require_known_format(content: Mapping[str, Any]) -> None:
    if content["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"its format is version {content['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade AudoFormer."
        )


def first_version(inputs: Mapping[str, Any]) -> int:
    """The format in which the work with these stored inputs began. New work has no inputs."""
    return int(inputs.get("began_as", 1)) if inputs else FORMAT_VERSION


def former_defaults(inputs: Mapping[str, Any], job: str) -> dict[str, Any]:
    """The settings that make today's code go on as the work began. Its command need not have named them."""
    version = first_version(inputs)
    defaults: dict[str, Any] = {}
    if version < 4:
        defaults["repairs"] = False
        defaults["checks_flip"] = False
        defaults["trains_on_a_sample"] = False
    if version < 3:
        for name, value in _DEFAULTS_BEFORE_VERSION_3.items():
            if inputs.get(name) == value:
                defaults[name] = value
    if version < 2 and job == "adapt":
        defaults["adm"] = True  # every model was given one, which its checkpoints hold
    return defaults


def takes_labels_of_no_class(version: int) -> bool:
    """Work that began before version 4 left out the images that --labels said were of no class."""
    return version >= 4


def item_digest(version: int) -> Callable[[Image.Image], bytes]:
    """How work that began in this version hashes a dataset's images. Its rows are in the digests' order."""
    return _png_digest if version == 1 else pixel_digest


def _png_digest(picture: Image.Image) -> bytes:
    buffer = io.BytesIO()
    picture.save(buffer, "PNG", compress_level=1)
    return hashlib.sha256(buffer.getvalue()).digest()


def naming_inputs(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs that name an experiment's folder, as in version 1, so that its runs are still found."""
    named = {name: value for name, value in inputs.items() if value or name not in _ADDED_SETTINGS}
    if "adm" in named and named["adm"] is None:
        named["adm"] = True
    return named


def upgraded_analysis(stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Version 1 took no labels, and drew no images for review. Version 2 suggested none.

    Before version 4, the original model classified every image.
    """
    changed = stored["predicted_before"] != stored["predicted_after"]
    order = np.random.default_rng(0).permutation(np.flatnonzero(changed))
    absent = dict.fromkeys(("suggested", "likely_rows", "likely_classes"), order[:0])
    absent |= {"trained_on": np.zeros_like(changed), "working_folder": np.zeros(0, np.uint8)}
    absent["compared"] = np.ones_like(changed)
    absent["digests"] = np.zeros((len(changed), 0), np.uint8)
    return {"review_order": order, **absent, **stored}


def upgraded_config(config: dict[str, Any]) -> dict[str, Any]:
    """A model's `config.json`. Version 1 knew only timm's ViTs."""
    # Imported here because it brings in timm, which the commands that open no model do without.
    from audoformer.models.libraries.vit_conversion import antialiases_positions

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


def began_with(inputs: Mapping[str, Any], model: "AudoFormer", fingerprint: "Fingerprint") -> bool:
    """Whether the work with these stored inputs began with `model`, which has this `fingerprint`.

    Before version 4, only a digest of the weights was stored. Where that covered other tensors than the model
    has today, it cannot tell, and the answer is yes.
    """
    if isinstance(inputs["model"], dict):
        return fingerprint.from_json(inputs["model"]).same_model(fingerprint)
    version = first_version(inputs)
    if version == 1 and model.adm is None:
        return True
    # Before version 3, a head that is followed by a temperature was taken out of its module.
    if version < 3 and any("product" in head for head in getattr(model.backbone, "heads", ())):
        return True
    return bool(inputs["model"] == weights_digest(model))


def weights_digest(model: "AudoFormer") -> str:
    """What versions 1 to 3 knew a model by."""
    digest = hashlib.sha256(repr((model.rows, model.preprocessing)).encode())
    digest.update((model.preprocessing.library or "").encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()


def upgraded_lineage(
    stored: Mapping[str, Tensor], config: Mapping[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the facts of a run's `lineage.safetensors`. Before version 4 it had no facts."""
    tensors = {name.replace("memory.lots", "memory.keys"): tensor for name, tensor in stored.items()}
    if "facts" in tensors:
        return tensors, json.loads(tensors.pop("facts").numpy().tobytes())
    settings, ancestors = config["settings"], config["lineage"]
    if ancestors and ancestors["parent"] != ancestors["original"] and settings["epochs"]:
        # Fine-tuning in a chain left the earlier backbone's embeddings among its own.
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("memory.")}
    prompts = _prompts_before_version_4(config["class_names"], settings.get("prompt"))
    guide = {"place": settings.get("guide"), "prompts": prompts, "fingerprint": None}
    return tensors, {"model": None, "guide": guide}


def _prompts_before_version_4(classes: list[str], prompt: str | None) -> list[str]:
    if prompt is None and all(re.fullmatch(r"LABEL_\d+", name) for name in classes):
        return []
    words = [re.sub(r" \(\d+\)$", "", name).partition(", ")[0].replace("_", " ") for name in classes]
    return [(prompt or PROMPT).replace("{}", word) for word in words]
