"""The files that a command reads, which its output must never replace."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from audoformer.data.image_set import is_location, locations_in
from audoformer.errors import InputError
from audoformer.runs.names import LINEAGE
from audoformer.runs.storage import CONFIG, WEIGHTS

PROCESSOR = "preprocessor_config.json"
CLASS_LIST = "classes.txt"
_MODEL_FILES = (CONFIG, WEIGHTS, LINEAGE, PROCESSOR, CLASS_LIST)


def input_files(chosen: Mapping[str, Any], *given: Any, model: Any = None) -> list[Path]:
    """Those of the `model`, of what else was `given` (data, a config file), and of the settings."""
    named = (*given, *map(chosen.get, ("classes", "class_shares", "labels")))
    files = [Path(place).expanduser() for data in named for place in locations_in(data)]
    models: tuple[Any, ...] = model, chosen.get("backbone"), chosen.get("guide")
    for place in map(_place, filter(is_location, models)):
        files += [place, *(folder / name for folder in (place, place / "adapted") for name in _MODEL_FILES)]
    return files


def require_apart(out: Path, *models: Any) -> None:
    """Even new files would change what a model's folder means."""
    for place in map(_place, filter(is_location, models)):
        own = place.parent if place.name == WEIGHTS else place
        if own.resolve() in (out.resolve(), out.resolve().parent if out.name == WEIGHTS else None):
            raise InputError(
                "--out is the model's own folder. The original is never altered: choose another."
            )


def _place(model: str | Path) -> Path:
    return Path(str(model).removeprefix("local-dir:")).expanduser()
