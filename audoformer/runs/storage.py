"""Create a model, and save and load it as `config.json` and `model.safetensors`."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from audoformer.data.preprocessing import Preprocessing
from audoformer.encoders.pretrained import load_pretrained
from audoformer.errors import InputError, first_line
from audoformer.files import json_bytes
from audoformer.model.architecture import Architecture
from audoformer.model.backbone import Backbone
from audoformer.model.network import AudoFormer, DomainMasks
from audoformer.runs.migrations import FORMAT_VERSION, require_known_format
from audoformer.settings import Settings

CONFIG = "config.json"
WEIGHTS = "model.safetensors"


def new_model(settings: Settings, classes: Sequence[str]) -> AudoFormer:
    """The pretrained backbone under untrained heads."""
    with torch.random.fork_rng(devices=[]):
        pretrained = load_pretrained(settings.backbone)
        backbone = Backbone(pretrained.vit, settings.attention_decay)
        backbone.resize(settings.image_size, pretrained.antialias_positions)
        torch.default_generator.manual_seed(settings.seed)
        preprocessing = Preprocessing(settings.image_size, pretrained.mean, pretrained.std)
        return AudoFormer(backbone, pretrained.architecture, preprocessing, classes, settings.adm)


def resize_model(model: AudoFormer, image_size: int) -> None:
    model.backbone.resize(image_size)
    model.preprocessing = model.preprocessing.at_size(image_size)


def model_digest(model: AudoFormer) -> str:
    digest = hashlib.sha256(repr((model.rows, model.preprocessing)).encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()


def model_files(model: AudoFormer, settings: Mapping[str, Any]) -> dict[str, bytes]:
    config = {
        "format_version": FORMAT_VERSION,
        "architecture": {
            "timm_name": model.architecture.name,
            "arguments": model.architecture.arguments | {"img_size": model.preprocessing.image_size},
            "pooling": model.backbone.pooling,
            "attention_decay": model.backbone.decay,
            "adm": model.adm is not None,
            "domain_masks": isinstance(model.masks, DomainMasks),
            "merged_rows": model.rows if model.rows != model.classes else None,
        },
        "class_names": model.classes,
        "preprocessing": asdict(model.preprocessing),
        "origin": model.origin,
        "settings": settings,
    }
    weights = save({key: value.cpu().contiguous() for key, value in model.state_dict().items()})
    return {WEIGHTS: weights, CONFIG: json_bytes(config)}


def holds_our_model(folder: Path) -> bool:
    # By the bytes, so that a config of ours that was cut short is still reported as ours.
    return (folder / CONFIG).is_file() and b'"format_version"' in (folder / CONFIG).read_bytes()


def load_model(folder: Path) -> tuple[AudoFormer, dict[str, Any]]:
    """The model, in eval mode on the CPU, and the settings that it was trained with."""
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        require_known_format(config)
        stored, pixels = config["architecture"], config["preprocessing"]
        architecture = Architecture(stored["timm_name"], stored["arguments"])
        preprocessing = Preprocessing(**pixels | {"mean": tuple(pixels["mean"]), "std": tuple(pixels["std"])})
        rows = stored["merged_rows"] or config["class_names"]
        with torch.device("meta"):
            backbone = Backbone(architecture.build(), stored["attention_decay"], stored["pooling"])
            model = AudoFormer(backbone, architecture, preprocessing, rows, stored["adm"], config["origin"])
            if stored["domain_masks"]:
                model.masks = DomainMasks()
        # Copied, because the file's tensors are mapped and it may be replaced while they are in use.
        weights = {k: v.clone() for k, v in load_file(folder / WEIGHTS).items()}
        model.load_state_dict(
            {k: v for k, v in weights.items() if stored["adm"] or not k.startswith("adm.")}, assign=True
        )
        return model.eval(), dict(config["settings"])
    except KeyError as error:
        raise InputError(f"Cannot load the model in {folder}: {CONFIG} lacks {error}.") from error
    except SafetensorError as error:
        raise InputError(f"Cannot load the model in {folder}: {WEIGHTS} is damaged ({error}).") from error
    except json.JSONDecodeError as error:
        raise InputError(f"Cannot load the model in {folder}: {CONFIG} is damaged ({error}).") from error
    except (OSError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot load the model in {folder}: {first_line(error)}") from error
