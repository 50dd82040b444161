"""Save and load a model as `config.json` and `model.safetensors`."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from audoformer.core.unknown import Detector
from audoformer.data.preprocessing import Preprocessing
from audoformer.errors import InputError, first_line
from audoformer.files import json_bytes
from audoformer.models.libraries.rebuilding import backbone_weights, description, rebuilt
from audoformer.models.network import AudoFormer, DomainMasks
from audoformer.runs.migrations import FORMAT_VERSION, upgraded_config

CONFIG = "config.json"
WEIGHTS = "model.safetensors"


def model_digest(model: AudoFormer) -> str:
    digest = hashlib.sha256(repr((model.rows, model.preprocessing)).encode())
    digest.update((model.preprocessing.library or "").encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()


def tensor_bytes(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """Copies are saved, since safetensors refuses tensors that share their memory."""
    copies = {key: value.detach().to("cpu", copy=True).contiguous() for key, value in tensors.items()}
    return save(copies, metadata)


def stored_weights(model: AudoFormer) -> dict[str, Tensor]:
    """Under their names in the file."""
    weights = {key: value for key, value in model.state_dict().items() if not key.startswith("backbone.")}
    backbone = backbone_weights(model.backbone)
    return {f"backbone.{key}": value for key, value in backbone.items()} | weights


def model_files(
    model: AudoFormer, settings: Mapping[str, Any], lineage: Mapping[str, Any] | None = None
) -> dict[str, bytes]:
    config = {
        "format_version": FORMAT_VERSION,
        "architecture": {
            "backbone": description(model.backbone),
            "neck": len(model.neck) > 0,
            "adm": model.adm is not None,
            "domain_masks": isinstance(model.masks, DomainMasks),
            "merged_rows": model.rows if model.rows != model.classes else None,
        },
        "class_names": model.classes,
        "preprocessing": asdict(model.preprocessing),
        "origin": model.origin,
        "lineage": lineage,
        "settings": settings,
    }
    detector = {f"detector.{k}": v for k, v in model.detector._asdict().items()} if model.detector else {}
    return {WEIGHTS: tensor_bytes(stored_weights(model) | detector), CONFIG: json_bytes(config)}


def holds_our_model(folder: Path) -> bool:
    # By the bytes, so that a config of ours that was cut short is still reported as ours.
    return (folder / CONFIG).is_file() and b'"format_version"' in (folder / CONFIG).read_bytes()


def load_model(
    folder: Path, replaced: Mapping[str, Tensor] | None = None
) -> tuple[AudoFormer, dict[str, Any]]:
    """The model, in eval mode on the CPU, and the settings that it was trained with.

    `replaced` weights take the place of the stored ones.
    """
    try:
        config = upgraded_config(json.loads((folder / CONFIG).read_bytes()))
        stored, pixels = config["architecture"], config["preprocessing"]
        preprocessing = Preprocessing(**pixels | {"mean": tuple(pixels["mean"]), "std": tuple(pixels["std"])})
        rows, weights = (
            stored["merged_rows"] or config["class_names"],
            load_file(folder / WEIGHTS) | dict(replaced or {}),
        )
        backbone = rebuilt(stored["backbone"], under("backbone", weights))
        with torch.device("meta"):
            model = AudoFormer(backbone, preprocessing, rows, stored["neck"], stored["adm"])
            if stored["domain_masks"]:
                model.masks = DomainMasks()
        for name, part in model.named_children():
            if part is not backbone:
                part.load_state_dict(under(name, weights, copy=True), assign=True)
        model.origin = config["origin"]
        if detector := under("detector", weights, copy=True):
            model.detector = Detector(**detector)
        return model.eval(), dict(config["settings"])
    except KeyError as error:
        raise InputError(f"Cannot load the model in {folder}: {CONFIG} lacks {error}.") from error
    except SafetensorError as error:
        raise InputError(f"Cannot load the model in {folder}: {WEIGHTS} is damaged ({error}).") from error
    except json.JSONDecodeError as error:
        raise InputError(f"Cannot load the model in {folder}: {CONFIG} is damaged ({error}).") from error
    except (OSError, TypeError, ValueError, RuntimeError, AttributeError, ImportError) as error:
        raise InputError(f"Cannot load the model in {folder}: {first_line(error)}") from error


def under(name: str, weights: Mapping[str, Tensor], copy: bool = False) -> dict[str, Tensor]:
    """What is kept must be a `copy`: the file's tensors are mapped, and it may be replaced meanwhile."""
    own = {
        key.removeprefix(f"{name}."): value for key, value in weights.items() if key.startswith(f"{name}.")
    }
    return {key: value.clone() for key, value in own.items()} if copy else own
