"""A model as ONNX, which onnxruntime has been seen to run."""

import json
import logging
import warnings

import torch

from audoformer.errors import InputError, TrainingError
from audoformer.models.module_backbone import probe_images
from audoformer.models.network import AudoFormer

_METADATA_VERSION = 1
_ONNX_BYTES = 2**31  # a protobuf's limit


def onnx_bytes(model: AudoFormer) -> bytes:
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
    images = probe_images(how.input_shape, 3)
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
        "layout": "NCHW, RGB" if len(how.mean) == 3 else "NCHW, grey",
    }
    if how.library:
        preprocessing = {"resize": "by a library", "library": json.loads(how.library), "layout": "NCHW"}
    program.model.metadata_props.update(
        format_version=str(_METADATA_VERSION),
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
    return bytes(content)
