"""Reads and writes the weights of the core's two networks. docs/learnt-core.md says how they are trained."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load, save_file
from torch import Tensor, nn

from audoformer.core.features import FEATURES
from audoformer.core.judge import JUDGE_INPUTS, Judge
from audoformer.core.propagation import ROUND_INPUTS, SCORE_TERMS, Propagation
from audoformer.errors import InputError

FILE = Path(__file__).with_name("weights.safetensors")
INPUT_NAMES = {
    "features": list(FEATURES),
    "round_inputs": list(ROUND_INPUTS),
    "score_terms": list(SCORE_TERMS),
    "judge": list(JUDGE_INPUTS),
}


class Networks(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.propagation = Propagation()
        self.judge = Judge()


def load_networks(device: torch.device) -> Networks:
    """The networks in `FILE`, frozen."""
    with torch.device("meta"):  # so that no initial weights are drawn from the caller's random generator
        networks = Networks()
    tensors = {name: tensor.to(device) for name, tensor in _read_tensors(FILE).items()}
    networks.load_state_dict(tensors, assign=True)
    return networks.requires_grad_(False)


def save_networks(networks: Networks, file: Path, provenance: dict[str, Any]) -> None:
    """Write the weights, with the names of their inputs and with how they were trained."""
    # One entry, because safetensors writes several in a random order, which would change the digest.
    metadata = {"audoformer": json.dumps(provenance | {"inputs": INPUT_NAMES})}
    save_file(networks.state_dict(), file, metadata)


def read_metadata(file: Path) -> dict[str, Any]:
    """The "inputs", the "recipe" and the data sets ("trained_on") of a weights file."""
    with safe_open(file, "pt") as stored:
        entries = stored.metadata() or {}
    metadata: dict[str, Any] = json.loads(entries.get("audoformer", "{}"))
    return metadata


def digest() -> str:
    """The SHA-256 of `FILE`, which a run records."""
    return hashlib.sha256(FILE.read_bytes()).hexdigest()


@functools.cache
def _read_tensors(file: Path) -> dict[str, Tensor]:
    stored_names = read_metadata(file).get("inputs", {})
    for group, names in INPUT_NAMES.items():
        if stored_names.get(group) != names:
            raise InputError(
                f"{file} was trained on other inputs ({group}) than this version of AudoFormer computes. "
                "Install AudoFormer again, or train the networks again with benchmarks.suite.train."
            )
    with torch.inference_mode(False):  # the tensors are cached, and may next be used outside that mode
        return load(file.read_bytes())
