"""Read another library's model from a folder or the hub. Nothing in its files is run."""

import argparse
import json
import pickle
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from audoformer.errors import InputError, first_line

_WRAPPING_KEYS = ("state_dict", "model_state_dict", "model")
# Every ViT has positions, so what stands before their key is a wrapper's prefix.
_POSITIONS = re.compile(r"(.*?)(pos_embed|((vit|deit|dinov2\w*)\.)?embeddings\.position_embeddings)")


@contextmanager
def loading(what: str) -> Iterator[None]:
    """Whatever is wrong with the files becomes one message that names them."""
    try:
        yield
    except LocalEntryNotFoundError as error:
        raise InputError(f"Cannot download {what}: check your connection, and the spelling.") from error
    except KeyError as error:
        raise InputError(f"Cannot load {what}: its files lack {error}.") from error
    except (OSError, ValueError, TypeError, RuntimeError, SafetensorError) as error:
        raise InputError(f"Cannot load {what}: {first_line(error)}") from error


def names_files(name: str) -> bool:
    """Whether it is a folder or a hub name, and not a name in timm's registry."""
    return "/" in name or Path(name).expanduser().is_dir()


def read_state_dict(file: Path) -> dict[str, Tensor]:
    """Bare, or as training scripts wrap and prefix it."""
    try:
        if file.suffix == ".safetensors":
            content: Any = load_file(file)
        else:
            with torch.serialization.safe_globals([argparse.Namespace]):  # timm's trainer saves its flags
                content = torch.load(file, map_location="cpu", weights_only=True)
    except (
        pickle.UnpicklingError,
        EOFError,
        RuntimeError,
        OSError,
        IndexError,
        KeyError,
        SafetensorError,
    ) as error:
        raise InputError(
            f"{file.name} is damaged or holds more than weights. Save `model.state_dict()` alone."
        ) from error
    if isinstance(content, Mapping):
        content = next((content[key] for key in _WRAPPING_KEYS if key in content), content)
    if not (isinstance(content, Mapping) and all(isinstance(value, Tensor) for value in content.values())):
        raise InputError(f"{file.name} is not a state dict.")
    prefix = next((match[1] for key in content if (match := _POSITIONS.fullmatch(key))), "")
    return {key.removeprefix(prefix): value for key, value in content.items()}


class ModelFiles:
    def __init__(self, name: str) -> None:
        self._name = name = name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("local-dir:")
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

    def config(self) -> dict[str, Any]:
        config = self.json("config.json")
        if config is None:
            raise InputError("it has no config.json.")
        if "format_version" in config:
            raise InputError("it is a trained AudoFormer model: give its folder to `adapt` as --model.")
        return dict(config)

    def weights(self) -> dict[str, Tensor]:
        if path := self._find("model.safetensors"):
            return read_state_dict(path)
        if index := self.json("model.safetensors.index.json"):
            shards = [self._find(shard) or shard for shard in sorted(set(index["weight_map"].values()))]
            return {key: tensor for shard in shards for key, tensor in load_file(shard).items()}
        if path := self._find("pytorch_model.bin"):
            return read_state_dict(path)
        raise InputError("it has neither model.safetensors nor pytorch_model.bin.")
