"""Three loaders behind one interface, and the choice among them."""

import importlib.util
from collections.abc import Sequence

import torch

from audoformer.data.checking import are_files
from audoformer.data.decoding import Source
from audoformer.data.image_set import Decoded
from audoformer.data.loaders.base import Loader
from audoformer.data.loaders.memory import MemoryLoader
from audoformer.data.loaders.pillow import TorchLoader
from audoformer.data.preprocessing import Preprocessing
from audoformer.errors import InputError
from audoformer.reporting import Reporter

__all__ = ["Loader", "dali_installed", "dali_problem", "open_loader", "require_loader"]

_TRIAL_IMAGES = 8
_TRIAL_MEAN_ERROR = 2.0  # grey levels; a wrong rotation or channel order is far above it


def dali_installed() -> bool:
    return all(importlib.util.find_spec(name) for name in ("nvidia", "nvidia.dali"))


def require_loader(name: str) -> None:
    if name == "dali" and not dali_installed():
        raise InputError("--loader dali needs DALI, which comes with the `gpu` extra.")


def open_loader(
    name: str,
    sources: Sequence[Source],
    preprocessing: Preprocessing,
    device: torch.device,
    budget: int,
    reporter: Reporter,
    decoded: Decoded | None = None,
) -> Loader:
    """`auto` holds the images on the device if they fit `budget` bytes, and otherwise streams them."""
    if name == "auto" and (decoded or len(sources) * preprocessing.side**2 * 3 <= budget):
        name = "memory"
    if (
        name == "auto"
        and device.type == "cuda"
        and preprocessing.is_plain_squash
        and are_files(sources)
        and dali_installed()
    ):
        if problem := dali_problem(sources[:_TRIAL_IMAGES], preprocessing, device):
            reporter.warn(f"Not using DALI, because {problem}.")
        else:
            name = "dali"
    if name == "memory":
        return MemoryLoader(sources, preprocessing, device, reporter, decoded)
    if name == "dali":
        return _dali_loader(sources, preprocessing, device)
    return TorchLoader(sources, preprocessing, device)


def dali_problem(sources: Sequence[Source], preprocessing: Preprocessing, device: torch.device) -> str | None:
    """Why DALI cannot be trusted with these files on this device, if it cannot."""
    try:
        loader = _dali_loader(sources, preprocessing, device)
        ((squares, _),) = loader.squares([torch.arange(len(sources))])
        actual = squares.cpu().float()
    except Exception as error:
        return f"it failed on a small case ({type(error).__name__}: {error})"
    expected = torch.stack([torch.from_numpy(preprocessing.read_square(path)) for path in sources])
    if (actual - expected).abs().flatten(1).mean(1).max() > _TRIAL_MEAN_ERROR:
        return "its pixels differ from Pillow's"
    return None


def _dali_loader(sources: Sequence[Source], preprocessing: Preprocessing, device: torch.device) -> Loader:
    from audoformer.data.loaders.dali import DaliLoader

    return DaliLoader(sources, preprocessing, device)
