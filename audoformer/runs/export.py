"""Write a model for use without this package. The ADM stays behind."""

import io
import json
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from audoformer.errors import InputError, TrainingError
from audoformer.models.libraries.original_form import original_checkpoint, original_state_dict, write_folder
from audoformer.models.network import AudoFormer
from audoformer.runs.destination import Destination, writing_to
from audoformer.runs.folder import holds_run
from audoformer.runs.inputs import CLASS_LIST, PROCESSOR, input_files
from audoformer.runs.names import STAGES
from audoformer.runs.onnx_export import onnx_bytes
from audoformer.runs.opening import open_model, run_folder
from audoformer.runs.storage import CONFIG, WEIGHTS, model_digest, tensor_bytes
from audoformer.settings import names_for

_STATE_DICTS = (".pt", ".pth", ".ckpt", ".bin", ".tar", ".safetensors")
_EXPORT = "export"


def export_model(load: Callable[[], AudoFormer], out: Path, overwrite: bool, inputs: Iterable[Path]) -> bool:
    """`load` is called once `out` is known to be usable. Returns whether its form has preprocessing."""
    suffix = out.suffix.lower()
    as_file = suffix in (".onnx", *_STATE_DICTS)
    if out.is_dir() if as_file else out.is_file():
        raise InputError(f"--out must name a folder, or an .onnx, {', '.join(_STATE_DICTS)} file, not {out}.")
    folder = out.parent if as_file else out
    destination = Destination(folder, _EXPORT, inputs, overwrite=overwrite if as_file else None)
    destination.require()
    # Beside a run's files, a model's would be taken for them, or hide the stages of a `run`.
    places = [folder, *(folder / stage for stage in STAGES)]
    if (not as_file and any(map(holds_run, places))) or (suffix == ".safetensors" and holds_run(folder)):
        raise InputError(f"{folder} holds a run. Choose another --out.")
    for place in places[1:]:
        Destination(place, _EXPORT).require_unlocked()
    names = [out.name] if as_file else [CONFIG, WEIGHTS]
    if not overwrite:
        _require_empty(destination, names, out)
    model = load()
    files = {out.name: _file_bytes(model, suffix)} if as_file else _folder_files(model)
    if not overwrite:
        _require_empty(destination, list(files), out)
    destination.require(dict.fromkeys(names, b"") | files)
    # What is left of an export in another form would be read with this one.
    destination.write(files, obsolete=() if as_file else (CONFIG, PROCESSOR, CLASS_LIST))
    return suffix == ".onnx" or CONFIG in files


def _require_empty(destination: Destination, names: list[str], out: Path) -> None:
    destination.require(names)  # first, so that --overwrite is advised only where it would work
    if any((destination.folder / name).exists() for name in names):
        raise InputError(f"{out} already holds a model. Use another --out, or --overwrite.")


def require_not_original(out: Path, model: Any) -> None:
    """An earlier export may have been adapted since. Its name tells or, once it is moved, its digest."""
    if not (run := run_folder(model)) or not out.exists():
        return
    try:
        config = json.loads((run / CONFIG).read_bytes())
        ancestors = [config["lineage"][key] for key in ("original", "parent")]
    except (ValueError, KeyError, TypeError):  # no adaptation, or damage that loading will name
        return
    place = out.parent if out.name == WEIGHTS and out.with_name(CONFIG).exists() else out
    named = [file for ancestor in ancestors for file in input_files({}, model=ancestor["name"])]
    is_original = any(file.exists() and file.samefile(place) for file in named)
    if not is_original and out.suffix.lower() != ".onnx":
        settings = config["settings"]
        left_out = ["prompt", *["backbone"] * (place / CONFIG).exists()]
        names = [name for name in names_for("open") if name not in left_out]
        with suppress(InputError):
            held = open_model(place, {name: settings[name] for name in names if settings.get(name)})[0]
            is_original = model_digest(held) in [ancestor["digest"] for ancestor in ancestors]
    if is_original:
        raise InputError(
            f"{run} was adapted from the model in {out}, which is never altered. Choose another --out."
        )


def _file_bytes(model: AudoFormer, suffix: str) -> bytes:
    if suffix == ".onnx":
        return onnx_bytes(model)
    if suffix == ".safetensors":
        return tensor_bytes(original_state_dict(model), {"format": "pt"})
    torch.save(original_checkpoint(model), buffer := io.BytesIO())
    return buffer.getvalue()


def _folder_files(model: AudoFormer) -> dict[str, bytes]:
    """The library writes elsewhere, so that a failure leaves what `--out` held whole."""
    with writing_to(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory() as folder:
        try:
            write_folder(model, Path(folder))
        except SafetensorError as error:  # which is how it reports a full disk
            raise TrainingError(
                f"Cannot write to {folder}: {error}. What was saved before is whole."
            ) from error
        return {file.name: file.read_bytes() for file in sorted(Path(folder).iterdir(), reverse=True)}
