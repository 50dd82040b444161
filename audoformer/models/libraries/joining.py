"""Join a backbone and its adapted head into the original library's state dict: the inverse of `splitting`."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.errors import InputError
from audoformer.models.libraries import vit_conversion, weight_norm
from audoformer.models.module_backbone import ModuleBackbone
from audoformer.models.network import AudoFormer
from audoformer.models.origin import Origin
from audoformer.models.readout import HeadLayer
from audoformer.models.vit_backbone import ViTBackbone

_SPARE_ROW_BIAS = -1e4  # its probability is then 0, and it still fits in fp16


def exportable_origin(model: AudoFormer) -> Origin:
    """The model's origin, if it has another library's form to go back to."""
    if model.origin is not None and model.origin.library != "vision-language":
        return model.origin
    kind = "made from class names" if model.origin else "that `source` trained"
    raise InputError(f"A model {kind} has no other library's form. Give an --out that ends in .onnx.")


def output_names(model: AudoFormer) -> list[str]:
    """The class of each row of the exported head. A single logit stands for the second of two classes."""
    return model.rows[1:] if exportable_origin(model).one_logit else model.rows


def joined_weights(model: AudoFormer, spare_rows: int = 0) -> dict[str, Tensor]:
    """The weights under their library's names. The head ends in `spare_rows` that are never predicted."""
    origin = exportable_origin(model)
    weight = model.classifier.get_parameter("weight").detach()
    bias = model.classifier.get_parameter("bias").detach()
    if origin.one_logit:
        weight = weight.diff(dim=0)
        bias = bias.diff()
    if spare_rows:
        # The mean row never has the largest logit, even in a head that has no bias.
        weight = torch.cat([weight, weight.mean(dim=0).expand(spare_rows, -1)])
        bias = F.pad(bias, (0, spare_rows), value=_SPARE_ROW_BIAS)
    if isinstance(model.backbone, ViTBackbone):
        return _join_vit(model.backbone, origin, weight, bias)
    assert isinstance(model.backbone, ModuleBackbone)
    return _join_module(model.backbone, weight, bias)


def _join_vit(backbone: ViTBackbone, origin: Origin, weight: Tensor, bias: Tensor) -> dict[str, Tensor]:
    state = dict(backbone.vit.state_dict())
    is_distilled = backbone.pooling == "class+distillation"
    if origin.library == "transformers":
        state = vit_conversion.from_timm_weights(state, origin.config)
        heads = vit_conversion.DISTILLED_HEADS if is_distilled else ("classifier",)
    else:
        heads = vit_conversion.TIMM_HEADS if is_distilled else ("head",)
    # The library averages its heads, where we add up their products.
    for name, columns in zip(heads, weight.chunk(len(heads), dim=1), strict=True):
        state[f"{name}.weight"] = columns * len(heads)
        state[f"{name}.bias"] = bias.clone()  # `transformers` refuses to save shared tensors
    return state


def _join_module(backbone: ModuleBackbone, weight: Tensor, bias: Tensor) -> dict[str, Tensor]:
    state = dict(backbone.module.state_dict())
    if backbone.architecture.library == "traced":
        for key in backbone.architecture.arguments.get("extra", ()):  # constants that only the trace has
            state.pop(key, None)
    widths = [layer["width"] for layer in backbone.heads]
    for layer, columns in zip(backbone.heads, weight.split(widths, dim=1), strict=True):
        state |= _layer_weights(layer, columns, bias / layer.get("scale", 1), state)
    return state


def _layer_weights(
    layer: HeadLayer, weight: Tensor, bias: Tensor, state: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The entries of the state dict that give one of the head's layers this weight and bias."""
    if "name" in layer:
        matrix = weight[..., None, None] if layer["convolution"] else weight
        weights = {f"{layer['name']}.weight": matrix.contiguous()}
        if layer["bias"]:
            weights[f"{layer['name']}.bias"] = bias
        return weights
    if "weight" in layer:
        key = layer["weight"]
        weights = {key: weight.T if layer.get("transposed") else weight.reshape(-1, *state[key].shape[1:])}
        if isinstance(layer["bias"], str):
            weights[layer["bias"]] = bias
        if "magnitude" in layer:
            weights[layer["magnitude"]] = weight_norm.magnitude_of(
                weights[key], state[layer["magnitude"]].shape
            )
        return weights
    # The module's head is not linear, so it can go back only if ours still just passes its logits on.
    identity = F.pad(torch.eye(layer["outputs"]), (layer["width"] - layer["outputs"], 0))
    if "link" in layer and torch.equal(weight, identity) and not bias.any():
        return {}
    raise InputError("This model's own head cannot hold the adapted one. Give an --out that ends in .onnx.")
