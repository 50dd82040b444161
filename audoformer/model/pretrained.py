"""Load a backbone by timm name, by Hugging Face name or from a folder."""

import json
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from safetensors import SafetensorError
from safetensors.torch import load_file
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor

from audoformer.errors import InputError, first_line, some_of
from audoformer.model import hugging_face
from audoformer.model.architecture import Architecture

_HEADS = ("head.", "head_dist.")
_IMAGENET = {"mean": timm.data.IMAGENET_DEFAULT_MEAN, "std": timm.data.IMAGENET_DEFAULT_STD}
_HALVES = {"mean": timm.data.IMAGENET_INCEPTION_MEAN, "std": timm.data.IMAGENET_INCEPTION_STD}


@dataclass(frozen=True)
class Pretrained:
    vit: VisionTransformer
    architecture: Architecture
    mean: tuple[float, ...]
    std: tuple[float, ...]
    antialias_positions: bool = True


def load_pretrained(name: str) -> Pretrained:
    try:
        if Path(name).expanduser().is_dir() or "/" in name:
            files = _Files(name.removeprefix("hf-hub:").removeprefix("hf_hub:"))
            config = files.json("config.json")
            if config is None:
                raise InputError("it has no config.json.")
            if "format_version" in config:
                raise InputError("it is a trained AudoFormer model: give it to `adapt` as --model.")
            return (_timm_files if "architecture" in config else _transformers_files)(files, config)
        return _timm_name(name)
    except LocalEntryNotFoundError as error:
        raise InputError(
            f"Cannot download the backbone '{name}': check your connection, and the spelling."
        ) from error
    except KeyError as error:
        raise InputError(f"Cannot load the backbone '{name}': its files lack {error}.") from error
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise InputError(f"Cannot load the backbone '{name}': {first_line(error)}") from error


def _timm_name(name: str) -> Pretrained:
    architecture = Architecture(name.partition(".")[0])
    vit = Architecture(name).build(pretrained=True)
    statistics: Any = vit.pretrained_cfg
    return Pretrained(vit, architecture, tuple(statistics["mean"]), tuple(statistics["std"]))


def _timm_files(files: "_Files", config: Mapping[str, Any]) -> Pretrained:
    arguments = {key: value for key, value in config.get("model_args", {}).items() if key != "num_classes"}
    if "global_pool" in config:
        arguments["global_pool"] = config["global_pool"]
    stored = config.get("pretrained_cfg", config)
    if "input_size" in stored:
        arguments.setdefault("img_size", stored["input_size"][-1])
    architecture = Architecture(config["architecture"], arguments)
    vit = _filled(architecture, {k: v for k, v in files.weights().items() if not k.startswith(_HEADS)})
    defaults: Any = vit.pretrained_cfg
    statistics = defaults | stored
    return Pretrained(vit, architecture, tuple(statistics["mean"]), tuple(statistics["std"]))


def _transformers_files(files: "_Files", config: Mapping[str, Any]) -> Pretrained:
    architecture = hugging_face.architecture_of(config)
    vit = _filled(architecture, hugging_face.to_timm_weights(files.weights()))
    processor = files.json("preprocessor_config.json") or {}
    statistics = _IMAGENET if config["model_type"].startswith("dinov2") else _HALVES
    if not processor.get("do_normalize", True):
        processor, statistics = {}, {"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}
    mean, std = (
        tuple(torch.tensor(processor.get(f"image_{key}", usual), dtype=torch.float64).expand(3).tolist())
        for key, usual in statistics.items()
    )
    return Pretrained(vit, architecture, mean, std, hugging_face.antialiases_positions(config))


def _filled(architecture: Architecture, weights: Mapping[str, Tensor]) -> VisionTransformer:
    with torch.device("meta"):  # drawing ViT-B's random weights takes longer than reading its real ones
        vit = architecture.build()
    expected = vit.state_dict()
    if odd := sorted(expected.keys() ^ weights.keys()):
        raise InputError(f"its weights do not match its config.json, at {some_of(odd, 3)}.")
    vit.load_state_dict({k: v.to(torch.float32, copy=True) for k, v in weights.items()}, assign=True)
    return vit


class _Files:
    """The files of a model, in a folder or on the hub."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._folder = Path(name).expanduser()
        if not self._folder.is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
            raise InputError("there is no such folder.")

    def _find(self, file: str) -> Path | None:
        if self._folder.is_dir():
            return self._folder / file if (self._folder / file).is_file() else None
        try:
            return Path(hf_hub_download(self._name, file))
        except LocalEntryNotFoundError:
            # The hub is out of reach. The file is missing only if the cache has recorded that.
            if try_to_load_from_cache(self._name, file) is None:
                raise
            return None
        except EntryNotFoundError:
            return None

    def json(self, file: str) -> Any:
        path = self._find(file)
        return json.loads(path.read_bytes()) if path else None

    def weights(self) -> dict[str, Tensor]:
        if path := self._find("model.safetensors"):
            return load_file(path)
        if index := self.json("model.safetensors.index.json"):
            shards = [self._find(shard) or shard for shard in sorted(set(index["weight_map"].values()))]
            return {key: tensor for shard in shards for key, tensor in load_file(shard).items()}
        if path := self._find("pytorch_model.bin"):
            try:
                return dict(torch.load(path, map_location="cpu", weights_only=True))
            except (pickle.UnpicklingError, EOFError) as error:
                raise InputError(f"{path.name} is damaged or holds more than weights.") from error
        raise InputError("it has neither model.safetensors nor pytorch_model.bin.")
