"""Save and load a model as `config.json` and `model.safetensors`."""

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
from audoformer.models.origin import Origin
from audoformer.models.stored_run import RunRecord
from audoformer.runs.migrations import FORMAT_VERSION, upgraded_config
from audoformer.runs.names import CONFIG, LINEAGE, WEIGHTS


def tensor_bytes(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """The content of a safetensors file. It saves copies, since safetensors refuses shared memory."""
    copies = {key: value.detach().to("cpu", copy=True).contiguous() for key, value in tensors.items()}
    return save(copies, metadata)


def stored_weights(model: AudoFormer) -> dict[str, Tensor]:
    """The model's parameters and buffers, under their names in `model.safetensors`."""
    weights = {f"backbone.{key}": value for key, value in backbone_weights(model.backbone).items()}
    return weights | {
        key: value for key, value in model.state_dict().items() if not key.startswith("backbone.")
    }


def model_files(
    model: AudoFormer, settings: Mapping[str, Any], lineage: Mapping[str, Any] | None = None
) -> dict[str, bytes]:
    """The name and the content of each of the model's two files."""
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
        "origin": asdict(model.origin) if model.origin else None,
        "lineage": lineage,
        "settings": settings,
    }
    weights = stored_weights(model)
    if model.detector:
        weights |= {f"detector.{name}": tensor for name, tensor in model.detector._asdict().items()}
    return {WEIGHTS: tensor_bytes(weights), CONFIG: json_bytes(config)}


def holds_our_model(folder: Path) -> bool:
    # The file is searched and not parsed, so that a config of ours that was cut short still counts as ours.
    return (folder / CONFIG).is_file() and b'"format_version"' in (folder / CONFIG).read_bytes()


def load_model(
    folder: Path, replaced: Mapping[str, Tensor] | None = None, name: str | None = None
) -> tuple[AudoFormer, dict[str, Any]]:
    """The model of a run, in eval mode on the CPU, and the settings that it was trained with.

    Args:
        replaced: weights that take the place of the stored ones.
        name: what the user called the run, if that is not `folder`.
    """
    try:
        config = upgraded_config(json.loads((folder / CONFIG).read_bytes()))
        model = _build(config, load_file(folder / WEIGHTS) | dict(replaced or {}))
        lineage = (folder / LINEAGE).read_bytes() if (folder / LINEAGE).exists() else None
        model.run = RunRecord(name or str(folder), folder.absolute(), config, lineage)
        return model.eval(), dict(config["settings"])
    except KeyError as error:
        raise InputError(f"Cannot load the model in {folder}: {CONFIG} lacks {error}.") from error
    except SafetensorError as error:
        raise InputError(f"Cannot load the model in {folder}: {WEIGHTS} is damaged ({error}).") from error
    except json.JSONDecodeError as error:
        raise InputError(f"Cannot load the model in {folder}: {CONFIG} is damaged ({error}).") from error
    except (OSError, TypeError, ValueError, RuntimeError, AttributeError, ImportError) as error:
        raise InputError(f"Cannot load the model in {folder}: {first_line(error)}") from error


def under(prefix: str, weights: Mapping[str, Tensor], copy: bool = False) -> dict[str, Tensor]:
    """The tensors whose keys start with `prefix` and a dot, without that start.

    Ask for a `copy` of any that are kept: `load_file` maps the file, which may be replaced later.
    """
    found = {}
    for key, tensor in weights.items():
        if key.startswith(f"{prefix}."):
            found[key.removeprefix(f"{prefix}.")] = tensor.clone() if copy else tensor
    return found


def _build(config: Mapping[str, Any], weights: Mapping[str, Tensor]) -> AudoFormer:
    architecture = config["architecture"]
    fields = config["preprocessing"]
    preprocessing = Preprocessing(**fields | {"mean": tuple(fields["mean"]), "std": tuple(fields["std"])})
    rows = architecture["merged_rows"] or config["class_names"]
    backbone = rebuilt(architecture["backbone"], under("backbone", weights))
    with torch.device("meta"):  # so that no random weights are drawn
        model = AudoFormer(backbone, preprocessing, rows, architecture["neck"], architecture["adm"])
        if architecture["domain_masks"]:
            model.masks = DomainMasks()
    for name, part in model.named_children():
        if part is not backbone:
            part.load_state_dict(under(name, weights, copy=True), assign=True)
    if config["origin"] is not None:
        model.origin = Origin(**config["origin"])
    detector = under("detector", weights, copy=True)
    if detector:
        model.detector = Detector(**detector)
    return model
