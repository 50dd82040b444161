"""Write a model in a form that can be used without this package. The ADM is left out."""

import io
import json
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from audoformer.errors import InputError, TrainingError
from audoformer.models.fingerprint import fingerprint
from audoformer.models.libraries import other_formats
from audoformer.models.libraries.dispatch import save_folder
from audoformer.models.libraries.original_form import original_checkpoint, original_state_dict
from audoformer.models.network import AudoFormer
from audoformer.runs.destination import Destination, writing_to
from audoformer.runs.folder import holds_run
from audoformer.runs.inputs import CLASS_LIST, PROCESSOR, input_files
from audoformer.runs.migrations import weights_digest
from audoformer.runs.names import STAGES
from audoformer.runs.onnx_export import onnx_bytes
from audoformer.runs.opening import open_model, run_folder, run_of_module
from audoformer.runs.storage import CONFIG, WEIGHTS, tensor_bytes
from audoformer.settings import names_for

# `.pth.tar` is no archive, but a common name for a checkpoint.
_FILE_ENDINGS = (".onnx", ".safetensors", ".pth", ".pt", ".ckpt", ".bin", ".pth.tar", ".pt.tar", ".ckpt.tar")
# These promise a file that we do not write, so they are not taken for a folder's name.
_OTHER_SUFFIXES = (
    *(".tar", ".zip", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar"),
    *(".pkl", ".pickle", ".joblib", ".npz", ".gguf", ".torchscript", ".json", ".csv", ".txt"),
    *(suffix for suffixes in other_formats.BY_SUFFIX for suffix in suffixes),
)
_EXPORT = "export"


def export_model(load: Callable[[], AudoFormer], out: Path, overwrite: bool, inputs: Iterable[Path]) -> bool:
    """Write the model that `load` returns, in the form that the name `out` asks for.

    `load` is called only once `out` is known to be usable. Returns whether the form holds the preprocessing.
    """
    is_file = _names_file(out)
    suffix = out.suffix.lower()
    folder = out.parent if is_file else out
    destination = Destination(folder, _EXPORT, inputs, overwrite=overwrite if is_file else None)
    destination.require()

    # Among a run's files, an exported model's would be taken for the run's own, or hide its stages.
    stage_folders = [folder / stage for stage in STAGES]
    if is_file:
        clashes = suffix == ".safetensors" and holds_run(folder)
    else:
        clashes = any(holds_run(place) for place in (folder, *stage_folders))
    if clashes:
        raise InputError(f"{folder} holds a run. Choose another --out.")
    for stage_folder in stage_folders:
        Destination(stage_folder, _EXPORT).require_unlocked()
    expected_names = [out.name] if is_file else [CONFIG, WEIGHTS]
    if not overwrite:
        _require_absent(destination, expected_names, out)

    model = load()
    files = {out.name: _file_bytes(model, suffix)} if is_file else _folder_files(model)
    if not overwrite:
        _require_absent(destination, list(files), out)
    destination.require(dict.fromkeys(expected_names, b"") | files)
    # The files of an earlier export for another library would be read together with these.
    destination.write(files, obsolete=() if is_file else (CONFIG, PROCESSOR, CLASS_LIST))
    return suffix == ".onnx" or CONFIG in files


def require_not_original(out: Path, model: Any) -> None:
    """Refuse to overwrite the model that the run was adapted from, even if that is an export of ours."""
    config = _run_config(model) if out.exists() else {}
    lineage = config.get("lineage") or {}
    ancestors = [lineage[key] for key in ("original", "parent") if key in lineage]
    if not ancestors:
        return
    existing = out.parent if out.name == WEIGHTS and out.with_name(CONFIG).exists() else out
    files = [file for ancestor in ancestors for file in input_files({}, model=ancestor["name"])]
    has_ancestors_path = any(file.exists() and file.samefile(existing) for file in files)
    if has_ancestors_path or _holds_ancestor(existing, ancestors, config["settings"]):
        raise InputError(
            f"The run was adapted from the model in {out}, which is never altered. Choose another --out."
        )


def _run_config(model: Any) -> dict[str, Any]:
    """The `config.json` of the model's run. Empty if there is none, or if it is damaged."""
    run = run_of_module(model)
    if run is not None:
        return run.config
    folder = run_folder(model)
    try:
        return dict(json.loads((folder / CONFIG).read_bytes())) if folder else {}
    except (ValueError, TypeError):
        return {}


def _holds_ancestor(path: Path, ancestors: list[dict[str, str]], settings: Mapping[str, Any]) -> bool:
    """Whether the model at `path` has an ancestor's digest, as one that was moved there would."""
    if path.suffix.lower() == ".onnx":
        return False
    chosen = {name: settings[name] for name in names_for("open") if settings.get(name) and name != "prompt"}
    if (path / CONFIG).exists():  # it brings its own architecture
        chosen.pop("backbone", None)
    try:
        model, _ = open_model(path, chosen)
    except InputError:
        return False
    digests = fingerprint(model).digest, weights_digest(model)  # runs before format version 4 have the second
    return any(ancestor["digest"] in digests for ancestor in ancestors)


def _names_file(out: Path) -> bool:
    """Whether `out` asks for one file, and not for a folder. A name that can be neither is refused."""
    is_file = out.name.lower().endswith(_FILE_ENDINGS)
    if is_file and not out.is_dir():
        return True
    has_other_format = out.suffix.lower() in _OTHER_SUFFIXES and not out.is_dir()
    if is_file or has_other_format or out.is_file():
        raise InputError(
            "--out must name a folder, or an .onnx, .safetensors, .pth, .pt, .ckpt, .bin or .pth.tar file, "
            f"not {out}."
        )
    return False


def _require_absent(destination: Destination, names: list[str], out: Path) -> None:
    destination.require(names)  # first, so that --overwrite is advised only where it would work
    if any((destination.folder / name).exists() for name in names):
        raise InputError(f"{out} already holds a model. Use another --out, or --overwrite.")


def _file_bytes(model: AudoFormer, suffix: str) -> bytes:
    if suffix == ".onnx":
        return onnx_bytes(model)
    if suffix == ".safetensors":
        return tensor_bytes(original_state_dict(model), {"format": "pt"})
    buffer = io.BytesIO()
    torch.save(original_checkpoint(model), buffer)
    return buffer.getvalue()


def _folder_files(model: AudoFormer) -> dict[str, bytes]:
    """The library's files. It writes them to a temporary folder, so that a failure leaves `--out` whole."""
    with writing_to(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory() as folder:
        try:
            save_folder(model, Path(folder))
        except SafetensorError as error:  # which is how it reports a full disk
            raise TrainingError(
                f"Cannot write to {folder}: {error}. What was saved before is whole."
            ) from error
        # In reverse order config.json comes last, and a folder is no model until that is written.
        return {file.name: file.read_bytes() for file in sorted(Path(folder).iterdir(), reverse=True)}
