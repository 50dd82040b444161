"""Convert a model to ONNX, and check with onnxruntime that it gives the same logits."""

import json
import logging
import warnings
from typing import Any

import torch
from torch import Tensor

from audoformer.data.preprocessing import Preprocessing
from audoformer.errors import InputError, TrainingError
from audoformer.models.module_backbone import probe_images
from audoformer.models.network import AudoFormer

_METADATA_VERSION = 1
_LARGEST_FILE = 2**31  # bytes, which is protobuf's limit


def onnx_bytes(model: AudoFormer) -> bytes:
    """The content of an ONNX file for any batch size, with the classes and the preprocessing as metadata."""
    try:
        import onnxruntime
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise InputError(
            "ONNX export needs the `onnx` extra, or `pip install onnxscript onnxruntime`."
        ) from error
    if sum(weight.nbytes for weight in model.backbone.parameters()) >= _LARGEST_FILE:
        raise InputError("This model is above the 2 GiB that one ONNX file can hold.")

    model.backbone.reference = True  # the plain blocks, which ONNX runtimes know how to fuse
    images = probe_images(model.preprocessing.input_shape, 3)
    content = _convert(model, images[:2])
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    for batch in (images[:1], images):  # other sizes than the one that was traced
        with torch.no_grad():
            expected = model(batch)
        actual = torch.from_numpy(session.run(None, {"images": batch.numpy()})[0])
        if not torch.allclose(actual, expected, rtol=1e-3, atol=1e-3):
            raise TrainingError("onnxruntime does not give the model's logits, so nothing was written.")
    return content


def _convert(model: AudoFormer, images: Tensor) -> bytes:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # the exporter warns about its own internals
        program = torch.onnx.export(
            model,
            (images,),
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    # The exporter's notes include stack traces, and so the user's paths.
    program.model.graph.metadata_props.clear()
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.model.metadata_props.update(
        format_version=str(_METADATA_VERSION),
        class_names=json.dumps(model.classes),
        preprocessing=json.dumps(_as_metadata(model.preprocessing)),
    )
    return bytes(program.model_proto.SerializeToString())


def _as_metadata(preprocessing: Preprocessing) -> dict[str, Any]:
    if preprocessing.library:
        return {"resize": "by a library", "library": json.loads(preprocessing.library), "layout": "NCHW"}
    return {
        "resize": "shorter side" if preprocessing.keep_aspect else "both sides",
        "resize_to": preprocessing.side,
        "interpolation": preprocessing.interpolation,
        "centre_crop": preprocessing.image_size,
        "scale": 1 / 255,
        "mean": preprocessing.mean,
        "std": preprocessing.std,
        "layout": "NCHW, RGB" if len(preprocessing.mean) == 3 else "NCHW, grey",
    }
