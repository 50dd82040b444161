"""Put an adapted model together again as the classifier that it came from."""

import ast
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

from audoformer.data import label_maps
from audoformer.errors import InputError
from audoformer.models.architecture import Architecture
from audoformer.models.libraries import timm_models, vit_conversion, weight_norm
from audoformer.models.libraries.state_dicts import with_versions
from audoformer.models.module_backbone import ModuleBackbone
from audoformer.models.network import AudoFormer
from audoformer.models.vit_backbone import ViTBackbone


def original_checkpoint(model: AudoFormer) -> dict[str, Any]:
    """The state dict where its checkpoint had it, among the same entries, with the present classes."""
    layout = _origin(model).get("checkpoint", {"path": [], "entries": "{}"})
    content: dict[str, Any] = original_state_dict(model)
    for key in reversed(layout["path"]):
        content = {key: content}
    entries = ast.literal_eval(layout["entries"])
    for key, value in _with_classes(entries, _origin(model).get("outputs", 0), model).items():
        content.setdefault(key, value)
    return content


def original_state_dict(model: AudoFormer) -> dict[str, Tensor]:
    """What the original's `load_state_dict` takes, once its head has as many rows."""
    origin = _origin(model)
    if origin["library"] == "transformers":
        from audoformer.models.libraries import transformers_models

        module = _transformers_module(model)
        state = module.state_dict()
        known = state | transformers_models.weights_as_in_files(module)
        if (config := origin.get("config", {})).get("model_type", "").startswith("dinov2"):
            key = f"{config['model_type']}.embeddings.position_embeddings"
            known[key] = vit_conversion.at_own_size(known[key], config)
    else:
        known = state = _weights(model)
    keys = origin.get("keys") or {origin.get("renamed", {}).get(name, name): name for name in state}
    for name, (direction, magnitude) in weight_norm.pairs_in(dict.fromkeys(keys.values())).items():
        if name in known:
            known = known | {direction: known[name], magnitude: weight_norm.magnitude_of(known[name])}
    if lost := [key for key, name in keys.items() if name not in known]:
        raise InputError(f"{origin['library']} no longer has a weight {lost[0]}. Export it as a folder.")
    # An auxiliary head or a loss's weights fit only the classes that they came with.
    stale = (origin.get("outputs"),) if origin.get("outputs") != len(_output_names(model)) else None
    unused = {key: value for key, value in model.backbone.unused_weights.items() if value.shape[:1] != stale}
    whole = {key: known[name] for key, name in keys.items()} | unused
    copies = {key: value.detach().clone().contiguous() for key, value in whole.items()}
    return with_versions(copies, origin.get("versions", {}), keys)


def write_folder(model: AudoFormer, folder: Path) -> None:
    """The library's own files or, for a library that has none, the state dict and the classes."""
    origin, how = _origin(model), model.preprocessing
    if origin["library"] == "timm":
        timm_models.save(model.backbone.architecture, _weights(model), _output_names(model), how, folder)
    elif origin["library"] == "transformers":
        from audoformer.models.libraries import transformers_models

        transformers_models.save(_transformers_module(model), how, origin.get("processor"), folder)
    else:
        save_file(original_state_dict(model), folder / "model.safetensors", {"format": "pt"})
        (folder / "classes.txt").write_text("".join(f"{name}\n" for name in model.rows), encoding="utf-8")


def _origin(model: AudoFormer) -> dict[str, Any]:
    if model.origin is None or model.origin["library"] == "vision-language":
        kind = "made from class names" if model.origin else "that `source` trained"
        raise InputError(f"A model {kind} has no other library's form. Give an --out that ends in .onnx.")
    return model.origin


def _with_classes(entries: Mapping[str, Any], outputs: int, model: AudoFormer) -> dict[str, Any]:
    """Each list or mapping that named the `outputs` of the original head names the model's, in that form."""
    updated = dict(entries)
    for key, value in entries.items():
        names = label_maps.names_in_order(value) if key in label_maps.KEYS else []
        if len(names) == max(outputs, 2) and len(set(names)) == len(names):
            updated[key] = value if names == model.rows else _in_form_of(value, model.rows)
        elif key == "num_classes" and value == outputs:
            updated[key] = len(_output_names(model))
        elif isinstance(value, Mapping):
            updated[key] = _with_classes(value, outputs, model)
    return updated


def _in_form_of(stored: Any, names: list[str]) -> Any:
    if not isinstance(stored, Mapping):
        return type(stored)(names)
    key, value = next(iter(stored.items()))
    if not isinstance(value, int):
        return {type(key)(row): name for row, name in enumerate(names)}
    if len(set(names)) < len(names):
        raise InputError(
            "Its checkpoint gives each class one row, and merged classes have several. Use ONNX."
        )
    return {name: row for row, name in enumerate(names)}


def _output_names(model: AudoFormer) -> list[str]:
    return model.rows[1:] if _origin(model).get("one_logit") else model.rows


def _transformers_module(model: AudoFormer) -> Any:
    from audoformer.models.libraries import transformers_models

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
        state |= _head_weights(head, part, bias / float(head.get("scale", 1)), state)
    return dict(state)


def _head_weights(
    head: Mapping[str, Any], weight: Tensor, bias: Tensor, state: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    if "name" in head:
        matrix = weight[..., None, None] if head["convolution"] else weight
        biases = {f"{head['name']}.bias": bias} if head["bias"] else {}
        return {f"{head['name']}.weight": matrix.contiguous()} | biases
    if "weight" in head:
        matrix = weight.T if head.get("transposed") else weight.reshape(-1, *state[head["weight"]].shape[1:])
        weights = {head["weight"]: matrix} | ({head["bias"]: bias} if head["bias"] else {})
        if key := head.get("magnitude"):
            weights[key] = weight_norm.magnitude_of(matrix, state[key].shape)
        return weights
    unchanged = F.pad(torch.eye(head["outputs"]), (head["width"] - head["outputs"], 0))
    if "link" in head and torch.equal(weight, unchanged) and not bias.any():
        return {}
    raise InputError("This model's own head cannot hold the adapted one. Give an --out that ends in .onnx.")
