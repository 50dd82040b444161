"""The files that a command reads, which its output must never replace."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from audoformer.data.image_set import is_location, locations_in
from audoformer.errors import InputError
from audoformer.runs.names import LINEAGE
from audoformer.runs.opening import run_of_module
from audoformer.runs.storage import CONFIG, WEIGHTS

PROCESSOR = "preprocessor_config.json"
CLASS_LIST = "classes.txt"
_MODEL_FILES = (CONFIG, WEIGHTS, LINEAGE, PROCESSOR, CLASS_LIST)


def input_files(chosen: Mapping[str, Any], *given: Any, model: Any = None) -> list[Path]:
    """The paths of the `model`, of what else was `given` (data, a config file), and in the settings."""
    files = []
    for data in (*given, chosen.get("classes"), chosen.get("class_shares"), chosen.get("labels")):
        files += [Path(location).expanduser() for location in locations_in(data)]
    for path in _model_paths([model, chosen.get("backbone"), chosen.get("guide")]):
        files.append(path)
        files += [folder / name for folder in (path, path / "adapted") for name in _MODEL_FILES]
    return files


def require_apart(out: Path, *models: Any) -> None:
    """Refuse an `out` that is a model's own folder. Even new files would change how that model is read."""
    out_paths = [out.resolve()]
    if out.name == WEIGHTS:
        out_paths.append(out.resolve().parent)
    for path in _model_paths(models):
        folder = path.parent if path.name == WEIGHTS else path
        if folder.resolve() in out_paths:
            raise InputError(
                "--out is the model's own folder. The original is never altered: choose another."
            )


def _model_paths(models: Iterable[Any]) -> list[Path]:
    """Where each model may lie on the disk. A module that was loaded from a run counts as that run."""
    paths = []
    for model in models:
        run = run_of_module(model)
        if run is not None:
            paths.append(run.folder)
        elif is_location(model):
            paths.append(Path(str(model).removeprefix("local-dir:")).expanduser())
    return paths
