"""Put an adapted model together again as the classifier that it came from."""

from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from audoformer.encoders import timm_models, vit_conversion
from audoformer.errors import InputError
from audoformer.model.architecture import Architecture
from audoformer.model.module_backbone import ModuleBackbone
from audoformer.model.network import AudoFormer
from audoformer.model.vit_backbone import ViTBackbone


def original_state_dict(model: AudoFormer) -> dict[str, Tensor]:
    """What the original's `load_state_dict` takes, once its head has as many rows."""
    origin = _origin(model)
    state = (
        _transformers_module(model).state_dict() if origin["library"] == "transformers" else _weights(model)
    )
    renamed = origin.get("renamed", {})
    return {renamed.get(key, key): value.detach().clone().contiguous() for key, value in state.items()}


def write_folder(model: AudoFormer, folder: Path) -> None:
    """The library's own files or, for a library that has none, the state dict and the classes."""
    origin, how = _origin(model), model.preprocessing
    if origin["library"] == "timm":
        timm_models.save(model.backbone.architecture, _weights(model), _output_names(model), how, folder)
    elif origin["library"] == "transformers":
        from audoformer.encoders import transformers_models

        transformers_models.save(_transformers_module(model), how, origin.get("processor"), folder)
    else:
        save_file(original_state_dict(model), folder / "model.safetensors", {"format": "pt"})
        (folder / "classes.txt").write_text("".join(f"{name}\n" for name in model.rows), encoding="utf-8")


def _origin(model: AudoFormer) -> dict[str, Any]:
    if model.origin is None:
        raise InputError(
            "A model that `source` trained has no other library's form. Give an --out that ends in .onnx."
        )
    return model.origin


def _output_names(model: AudoFormer) -> list[str]:
    return model.rows[1:] if _origin(model).get("one_logit") else model.rows


def _transformers_module(model: AudoFormer) -> Any:
    from audoformer.encoders import transformers_models

    architecture = model.backbone.architecture
    if isinstance(model.backbone, ViTBackbone):
        config = _origin(model)["config"] | {"image_size": model.preprocessing.image_size}
        name = vit_conversion.class_name(config, model.backbone.pooling == "class+distillation")
        architecture = Architecture(name, config, "transformers")
    return transformers_models.build(architecture, _weights(model), _output_names(model))


def _weights(model: AudoFormer) -> dict[str, Tensor]:
    backbone, origin = model.backbone, _origin(model)
    weight, bias = (model.classifier.get_parameter(name).detach() for name in ("weight", "bias"))
    if origin.get("one_logit"):
        weight, bias = weight.diff(dim=0), bias.diff()
    if isinstance(backbone, ViTBackbone):
        state, names = backbone.vit.state_dict(), ["head", "head_dist"]
        two = backbone.pooling == "class+distillation"
        if origin["library"] == "transformers":
            state = vit_conversion.from_timm_weights(state, origin["config"])
            names = list(vit_conversion.WITH_TEACHER) if two else ["classifier"]
        weight = weight * (1 + two)
        layer = {"width": weight.shape[1] // (1 + two), "convolution": False, "bias": True}
        heads = [layer | {"name": name} for name in names[: 1 + two]]
    else:
        assert isinstance(backbone, ModuleBackbone)
        extra = backbone.architecture.arguments.get("extra", ()) if origin["library"] == "traced" else ()
        state = {key: value for key, value in backbone.module.state_dict().items() if key not in extra}
        heads = backbone.heads
    for head, part in zip(heads, weight.split([head["width"] for head in heads], dim=1), strict=True):
        state[f"{head['name']}.weight"] = (
            part[..., None, None] if head["convolution"] else part
        ).contiguous()
        if head["bias"]:
            state[f"{head['name']}.bias"] = bias / float(head.get("scale", 1))
    return dict(state)
