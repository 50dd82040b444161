"""The two small learnt networks, which `python -m benchmarks.suite.train` writes."""

import functools
import hashlib
from pathlib import Path

import torch
from safetensors.torch import load
from torch import Tensor, nn

from audoformer.core.judge import Judge
from audoformer.core.propagation import Propagation

FILE = Path(__file__).with_name("weights.safetensors")


class Networks(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.propagation, self.judge = Propagation(), Judge()


def load_networks(device: torch.device) -> Networks:
    with torch.device("meta"):  # draws nothing from the caller's generator
        built = Networks()
    built.load_state_dict({key: value.to(device) for key, value in _read(FILE).items()}, assign=True)
    return built.requires_grad_(False)


@functools.cache
def _read(file: Path) -> dict[str, Tensor]:
    with torch.inference_mode(False):
        return load(file.read_bytes())


def digest() -> str:
    """The SHA-256 of the weights file, which a run records."""
    return hashlib.sha256(FILE.read_bytes()).hexdigest()
