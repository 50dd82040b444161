"""Write a model for use without this package. The ADM stays behind."""

import json
import logging
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save

from audoformer.encoders import timm_format, transformers_format
from audoformer.errors import InputError, TrainingError
from audoformer.files import json_bytes, replacing, require_writable, write_together
from audoformer.model.network import AudoFormer
from audoformer.runs.storage import CONFIG, FORMAT_VERSION, WEIGHTS, holds_our_model

_ONNX_BYTES = 2**31  # a protobuf's limit


def export_model(load: Callable[[], AudoFormer], out: Path, overwrite: bool) -> None:
    """`load` is called once `out` is known to be usable."""
    as_onnx = out.suffix.lower() == ".onnx"
    if (
        out.is_dir()
        if as_onnx
        else (out.is_file() or out.suffix.lower() in (".pt", ".pth", ".bin", ".safetensors"))
    ):
        raise InputError(f"--out must name an .onnx file or a folder, not {out}.")
    require_writable(out.parent if as_onnx else out)
    if not as_onnx and holds_our_model(out):
        raise InputError(f"{out} holds a run. Choose another --out.")
    if not overwrite and (out.exists() if as_onnx else (out / CONFIG).exists() or (out / WEIGHTS).exists()):
        raise InputError(f"{out} already holds a model. Use another --out, or --overwrite.")
    (_write_onnx if as_onnx else _write_original_form)(load(), out)


def _write_original_form(model: AudoFormer, folder: Path) -> None:
    if model.origin is None:
        raise InputError(
            "Only a model that came from transformers or timm can be saved in that form. "
            "For this one, give an --out that ends in .onnx."
        )
    configs, weights = (timm_format if model.origin["library"] == "timm" else transformers_format).to_files(
        model
    )
    tensors = save({key: value.contiguous() for key, value in weights.items()}, {"format": "pt"})
    folder.mkdir(parents=True, exist_ok=True)
    write_together(
        folder, {WEIGHTS: tensors} | {name: json_bytes(config) for name, config in configs.items()}
    )


def _write_onnx(model: AudoFormer, file: Path) -> None:
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise InputError(
            "ONNX export needs the `onnx` extra, or `pip install onnxscript onnxruntime`."
        ) from error
    if sum(weight.nbytes for weight in model.backbone.parameters()) >= _ONNX_BYTES:
        raise InputError("This model is above the 2 GiB that one ONNX file can hold.")
    how = model.preprocessing
    model.backbone.reference = True  # the plain blocks, which ONNX runtimes know how to fuse
    images = torch.randn(3, 3, how.image_size, how.image_size, generator=torch.Generator().manual_seed(0))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # the exporter's, about its own internals
        program = torch.onnx.export(
            model,
            (images[:2],),
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    program.model.graph.metadata_props.clear()
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # the exporter's notes, with the user's paths in their stack traces
    preprocessing = {
        "resize": "shorter side" if how.keep_aspect else "both sides",
        "resize_to": how.side,
        "interpolation": how.interpolation,
        "centre_crop": how.image_size,
        "scale": 1 / 255,
        "mean": how.mean,
        "std": how.std,
        "layout": "NCHW, RGB",
    }
    program.model.metadata_props.update(
        format_version=str(FORMAT_VERSION),
        class_names=json.dumps(model.classes),
        preprocessing=json.dumps(preprocessing),
    )
    content = program.model_proto.SerializeToString()

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    for batch in (images[:1], images):
        with torch.no_grad():
            expected = model(batch)
        actual = torch.from_numpy(session.run(None, {"images": batch.numpy()})[0])
        if not torch.allclose(actual, expected, rtol=1e-3, atol=1e-3):
            raise TrainingError("onnxruntime does not give the model's logits, so nothing was written.")
    file.parent.mkdir(parents=True, exist_ok=True)
    with replacing(file) as partial:
        partial.write_bytes(content)
