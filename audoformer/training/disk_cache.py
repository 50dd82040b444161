"""Cached views on disk, for experiments that run the same frozen blocks on the same images many times."""

import hashlib
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from audoformer.data.checking import content_digest, map_files
from audoformer.data.loaders import Loader
from audoformer.data.sampling import Crops
from audoformer.files import replacing
from audoformer.model.backbone import Backbone
from audoformer.reporting import Reporter

# Raise it when the frozen blocks come to give another state for the same inputs.
_VERSION = 1


def view_name(backbone: Backbone, loader: Loader, crops: Crops, count: int, precision: str) -> str:
    """A digest of everything that the state of the first `count` images depends on."""
    facts = _VERSION, backbone.vit, backbone.decay, loader.preprocessing, loader.name == "dali", precision
    digest = hashlib.sha256(repr(facts).encode())
    for content in map_files(content_digest, loader.paths[:count]):
        digest.update(content)
    frozen = [weight for weight in backbone.parameters() if not weight.requires_grad]
    for tensor in (*crops, *frozen):
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()


class DiskCache:
    """Nothing depends on its files: one that is missing or damaged is computed again."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder).expanduser()

    def read(self, name: str, view: Tensor) -> bool:
        try:
            view.copy_(load_file(self._folder / f"{name}.safetensors")["state"])
        except (OSError, SafetensorError):
            return False
        return True

    def write(self, name: str, view: Tensor, reporter: Reporter) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with replacing(self._folder / f"{name}.safetensors") as partial:
                save_file({"state": view}, partial)
        except (OSError, SafetensorError) as error:
            reporter.warn(f"Cannot keep cached views in {self._folder}: {error}")
