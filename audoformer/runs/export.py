"""Write a model for use without this package. The ADM stays behind."""

import io
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from audoformer.encoders.original_form import original_state_dict, write_folder
from audoformer.errors import InputError
from audoformer.files import require_writable, write_together
from audoformer.model.network import AudoFormer
from audoformer.runs.onnx_export import onnx_bytes
from audoformer.runs.storage import CONFIG, WEIGHTS, holds_our_model, tensor_bytes

_STATE_DICTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")


def export_model(load: Callable[[], AudoFormer], out: Path, overwrite: bool) -> None:
    """`load` is called once `out` is known to be usable."""
    suffix = out.suffix.lower()
    as_file = suffix in (".onnx", *_STATE_DICTS)
    if out.is_dir() if as_file else out.is_file():
        raise InputError(f"--out must name a folder, or an .onnx, {', '.join(_STATE_DICTS)} file, not {out}.")
    folder = out.parent if as_file else out
    require_writable(folder)
    if holds_our_model(folder) and (not as_file or suffix == ".safetensors"):
        raise InputError(f"{folder} holds a run. Choose another --out.")
    held = [out] if as_file else [out / name for name in (CONFIG, WEIGHTS, "classes.txt")]
    if not overwrite and any(file.exists() for file in held):
        raise InputError(f"{out} already holds a model. Use another --out, or --overwrite.")
    model = load()
    files = {out.name: _file_bytes(model, suffix)} if as_file else _folder_files(model)
    folder.mkdir(parents=True, exist_ok=True)
    write_together(folder, files)


def _file_bytes(model: AudoFormer, suffix: str) -> bytes:
    if suffix == ".onnx":
        return onnx_bytes(model)
    if suffix == ".safetensors":
        return tensor_bytes(original_state_dict(model), {"format": "pt"})
    torch.save(original_state_dict(model), buffer := io.BytesIO())
    return buffer.getvalue()


def _folder_files(model: AudoFormer) -> dict[str, bytes]:
    """The library writes elsewhere, so that a failure leaves what `--out` held whole."""
    with tempfile.TemporaryDirectory() as folder:
        write_folder(model, Path(folder))
        return {file.name: file.read_bytes() for file in sorted(Path(folder).iterdir(), reverse=True)}
