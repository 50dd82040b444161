"""The two ways to adapt to new images after a run: go on from it, or start afresh from its original model."""

import json
import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm

from audoformer.data.image_set import locations_in
from audoformer.jobs.arguments import Data
from audoformer.runs.names import CONFIG, STAGES
from audoformer.settings import flag

_OPENING_SETTINGS = ("classes", "image_size", "resize", "mean", "std", "guide", "prompt")
"""What a first run was told about its model, and a new first run has to be told again."""


def go_on_command(run: Path, data: Data) -> str:
    """The command that adapts the `run`'s own model, and protects the images that it was adapted to."""
    return _adapt_command(str(run), data, [])


def start_afresh_command(run: Path, data: Data) -> str | None:
    """The command that adapts the model that the `run`'s chain began with, to `data` alone.

    None if that model cannot be named: it was a live module, or a run of the chain is gone.
    """
    visited = set()
    while (run / CONFIG).is_file() and run.resolve() not in visited:
        visited.add(run.resolve())
        config = json.loads((run / CONFIG).read_bytes())
        lineage = config.get("lineage")
        if not lineage:
            return None
        parent = lineage["parent"]["name"]
        if parent == f"../{STAGES[0]}":  # the source stage of the same `run` command
            parent = str(run.resolve().with_name(STAGES[0]))
        if lineage["parent"] == lineage["original"]:
            return _first_run_again(parent, config["settings"], data)
        run = Path(parent)
    return None


def _first_run_again(model: str, settings: dict[str, Any], data: Data) -> str | None:
    # A live module leaves only the name of its Python class.
    if model.isidentifier() and not (Path(model).exists() or timm.is_model(model)):
        return None
    names = list(_OPENING_SETTINGS)
    if Path(model).is_file():  # a state dict does not say what its architecture is
        names.append("backbone")
    flags = []
    for name in names:
        if settings.get(name) is not None:
            flags += [flag(name), str(settings[name])]
    return _adapt_command(model, data, flags)


def _adapt_command(model: str, data: Data, flags: Sequence[str]) -> str:
    words = ["audoformer-train", "adapt", "--model", model]
    for place in locations_in(data) or ["DATA"]:
        words += ["--data", str(place)]
    words += [*flags, "--out", "NEW_RUN"]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
