"""Create a model, and save and load it as `config.json` and `model.safetensors`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from audoformer.data.loaders.base import Preprocessing
from audoformer.errors import InputError
from audoformer.model.architecture import Architecture
from audoformer.model.backbone import Backbone
from audoformer.model.network import AudoFormer, DomainMasks
from audoformer.model.pretrained import load_pretrained
from audoformer.settings import Settings

FORMAT_VERSION = 1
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
    model.preprocessing = replace(model.preprocessing, image_size=image_size)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write that takes `path`'s place once it is whole."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.touch()
        usual_mode = partial.stat().st_mode
        yield partial
        partial.chmod(usual_mode)  # safetensors makes its files private
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def save_model(model: AudoFormer, settings: Mapping[str, Any], folder: Path) -> None:
    arguments = model.architecture.arguments | {"img_size": model.preprocessing.image_size}
    with replacing(folder / WEIGHTS) as partial:
        save_file({key: value.cpu().contiguous() for key, value in model.state_dict().items()}, partial)
    config = {
        "format_version": FORMAT_VERSION,
        "architecture": {
            "timm_name": model.architecture.name,
            "arguments": arguments,
            "attention_decay": model.backbone.decay,
            "adm": model.has_adm,
            "domain_masks": isinstance(model.masks, DomainMasks),
        },
        "class_names": model.classes,
        "preprocessing": asdict(model.preprocessing),
        "settings": settings,
    }
    write_json(folder / CONFIG, config)


def model_folder(model: str | Path) -> Path:
    """The folder that holds the model: `model` itself or, for the output of `run`, its adapted stage."""
    root = Path(model).expanduser()
    if not root.is_dir():
        raise InputError(f"The model {model} is not a folder. Give the --out folder of an earlier run.")
    for folder in (root, root / "adapted"):
        if (folder / CONFIG).is_file():
            return folder
    hint = f" Did you mean {root / 'source'}?" if (root / "source" / CONFIG).is_file() else ""
    raise InputError(f"{model} holds no model: it has no {CONFIG}.{hint}")


def load_model(folder: Path) -> tuple[AudoFormer, dict[str, Any]]:
    """The model, in eval mode on the CPU, and the settings that it was trained with."""
    try:
        config = json.loads((folder / CONFIG).read_bytes())
        if "format_version" not in config:
            raise InputError("AudoFormer did not write it. To train on a pretrained model, use --backbone.")
        if config["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"its format is version {config['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade AudoFormer."
            )
        stored, pixels = config["architecture"], config["preprocessing"]
        architecture = Architecture(stored["timm_name"], stored["arguments"])
        preprocessing = Preprocessing(pixels["image_size"], tuple(pixels["mean"]), tuple(pixels["std"]))
        with torch.device("meta"):
            backbone = Backbone(architecture.build(), stored["attention_decay"])
            model = AudoFormer(
                backbone, architecture, preprocessing, config["class_names"], stored.get("adm", True)
            )
            if stored.get("domain_masks"):
                model.masks = DomainMasks()
        # Copied, because the file's tensors are mapped and it may be replaced while they are in use.
        model.load_state_dict({k: v.clone() for k, v in load_file(folder / WEIGHTS).items()}, assign=True)
        return model.eval(), dict(config["settings"])
    except KeyError as error:
        raise InputError(f"Cannot load the model in {folder}: {CONFIG} lacks {error}.") from error
    except SafetensorError as error:
        raise InputError(f"Cannot load the model in {folder}: {WEIGHTS} is damaged ({error}).") from error
    except json.JSONDecodeError as error:
        raise InputError(f"Cannot load the model in {folder}: {CONFIG} is damaged ({error}).") from error
    except (OSError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot load the model in {folder}: {error}") from error
