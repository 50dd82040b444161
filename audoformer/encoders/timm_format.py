"""timm's classifiers: from its files, its registry or a live module, and back to its files."""

import math
from collections.abc import Mapping
from typing import Any

import timm
import torch
from timm.data import ImageNetInfo, infer_imagenet_subset
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from audoformer.data.preprocessing import Preprocessing
from audoformer.encoders.foreign import HEADLESS, Classifier, head_weights
from audoformer.errors import InputError
from audoformer.model.architecture import Architecture, ratio_for
from audoformer.model.network import AudoFormer

_HEADS = ("head", "head_dist")
_NO_EFFECT_IN_EVAL = (
    "num_classes",
    "drop_",
    "pos_drop",
    "attn_drop",
    "proj_drop",
    "patch_drop",
    "weight_init",
    "dynamic_img_size",
)


def architecture_of(config: Mapping[str, Any]) -> Architecture:
    given = config.get("model_args", {})
    arguments = {key: value for key, value in given.items() if not key.startswith(_NO_EFFECT_IN_EVAL)}
    if "global_pool" in config:
        arguments["global_pool"] = config["global_pool"]
    stored = config.get("pretrained_cfg", config)
    if "input_size" in stored:
        arguments.setdefault("img_size", stored["input_size"][-1])
    return Architecture(config["architecture"], arguments)


def without_head(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: value for key, value in weights.items() if key.partition(".")[0] not in _HEADS}


def from_files(config: Mapping[str, Any], weights: Mapping[str, Tensor]) -> Classifier:
    stored = dict(config.get("pretrained_cfg", config))
    labels = {key: config[key] for key in ("label_names", "label_descriptions") if key in config}
    return _classifier(architecture_of(config), weights, stored | labels)


def from_registry(name: str, weights: Mapping[str, Tensor] | None) -> Classifier:
    """timm's own weights for `name`, or these, which may be for another image size."""
    architecture = Architecture(name.partition(".")[0])
    if weights is None:
        return from_module(timm.create_model(name, pretrained=True))
    with torch.device("meta"):
        plain: Any = Architecture(name).build()
    positions = weights["pos_embed"].shape[1] - (0 if plain.no_embed_class else plain.num_prefix_tokens)
    arguments: dict[str, Any] = {"img_size": math.isqrt(positions) * plain.patch_embed.patch_size[0]}
    if "fc_norm.weight" in weights:
        arguments["global_pool"] = "avg"
    return _classifier(Architecture(architecture.name, arguments), weights, plain.pretrained_cfg)


def from_module(module: Any) -> Classifier:
    """A copy: the module is left as it is."""
    if not isinstance(module, VisionTransformer):
        hint = (
            " Give the folder that its save_pretrained writes." if hasattr(module, "save_pretrained") else ""
        )
        raise InputError(f"it is a {type(module).__name__}, not one of timm's plain ViTs or DeiTs.{hint}")
    stored = dict(getattr(module, "pretrained_cfg", {}))
    usual = "deit_base_distilled_patch16_224" if hasattr(module, "dist_token") else "vit_base_patch16_224"
    name = stored.get("architecture", usual)
    with torch.device("meta"):
        registered = _shape_of(Architecture(name).build())
    arguments = {key: value for key, value in _shape_of(module).items() if value != registered[key]}
    stored = {"mean": timm.data.IMAGENET_DEFAULT_MEAN, "std": timm.data.IMAGENET_DEFAULT_STD} | stored
    classifier = _classifier(Architecture(name, arguments), module.state_dict(), stored)
    if _layers(classifier.vit) != _layers(module):
        odd = sorted(_layers(module) - _layers(classifier.vit) or _layers(classifier.vit) - _layers(module))[
            0
        ]
        raise InputError(f"it differs from timm's {name} in a way that cannot be stored, at {odd}.")
    return classifier


def to_files(model: AudoFormer) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """`config.json` and the weights, for `timm.create_model("local-dir:...")`."""
    how, arguments = model.preprocessing, model.architecture.arguments
    if "norm_eps" in arguments:
        raise InputError("timm's files cannot record this model's norm layer. Export it as ONNX.")
    config = {
        "architecture": model.architecture.name,
        "num_classes": len(model.rows),
        "label_names": model.rows,
        "model_args": arguments | {"img_size": how.image_size},
        "pretrained_cfg": {
            "input_size": [3, how.image_size, how.image_size],
            "fixed_input_size": True,
            "interpolation": how.interpolation,
            "crop_pct": min(how.image_size / (how.side + 0.01), 1.0)
            if how.margin
            else 1.0,  # timm rounds down
            "crop_mode": "center" if how.keep_aspect else "squash",
            "mean": how.mean,
            "std": how.std,
            "num_classes": len(model.rows),
            "first_conv": "patch_embed.proj",
            "classifier": "head",
        },
    }
    heads = _HEADS if model.backbone.pooling == "class+distillation" else _HEADS[:1]
    return {"config.json": config}, model.backbone.vit.state_dict() | head_weights(model, heads)


def _classifier(
    architecture: Architecture, weights: Mapping[str, Tensor], stored: Mapping[str, Any]
) -> Classifier:
    vit: Any = architecture.filled(without_head(weights))
    heads = [(weights[f"{h}.weight"], weights[f"{h}.bias"]) for h in _HEADS if f"{h}.weight" in weights]
    if not heads:
        raise InputError(HEADLESS)
    (size, width), how = vit.patch_embed.img_size, vit.pretrained_cfg | dict(stored)
    if size != width or how.get("crop_mode", "center") not in ("center", "squash"):
        raise InputError("only square inputs that are squashed or cropped from the centre are supported.")
    preprocessing = Preprocessing(
        size,
        tuple(how["mean"]),
        tuple(how["std"]),
        resize_to=max(math.floor(size / how["crop_pct"]), size),
        keep_aspect=how.get("crop_mode", "center") == "center",
        interpolation=how["interpolation"],
        round_crop=True,
    )
    pooling = "class+distillation" if len(heads) == 2 else "timm"
    names = _class_names(stored, len(heads[0][1]))
    return Classifier(vit, architecture, preprocessing, pooling, heads, names, {"library": "timm"})


def _class_names(stored: Mapping[str, Any], count: int) -> list[str]:
    names, descriptions = stored.get("label_names"), stored.get("label_descriptions", {})
    if isinstance(names, dict):
        names = [names.get(str(row), names.get(row, row)) for row in range(count)]
    if names and len(names) == count:
        return [str(descriptions.get(name, name)) for name in names]
    if stored.get("num_classes", 1000) == count and (subset := infer_imagenet_subset({"num_classes": count})):
        info = ImageNetInfo(subset)
        return [info.index_to_description(row) for row in range(count)]
    return [str(row) for row in range(count)]


def _shape_of(vit: Any) -> dict[str, Any]:
    block = vit.blocks[0]
    return {
        "img_size": list(vit.patch_embed.img_size),
        "patch_size": vit.patch_embed.patch_size[0],
        "embed_dim": vit.embed_dim,
        "depth": len(vit.blocks),
        "num_heads": block.attn.num_heads,
        "mlp_ratio": ratio_for(block.mlp.fc1.out_features, vit.embed_dim),
        "qkv_bias": block.attn.qkv.bias is not None,
        "qk_norm": not isinstance(block.attn.q_norm, nn.Identity),
        "init_values": None if isinstance(block.ls1, nn.Identity) else 1.0,
        "class_token": vit.has_class_token,
        "reg_tokens": vit.num_reg_tokens,
        "no_embed_class": vit.no_embed_class,
        "pre_norm": not isinstance(vit.norm_pre, nn.Identity),
        "global_pool": vit.global_pool,
        "fc_norm": not isinstance(vit.fc_norm, nn.Identity),
        "norm_eps": block.norm1.eps,
    }


def _layers(vit: Any) -> set[str]:
    """What no state dict shows: the kinds of the activations and the norms."""
    return {
        f"{name} ({type(layer).__name__})"
        for name, layer in vit.named_modules()
        if name.rpartition(".")[2] in ("act", "norm1", "norm2", "mlp", "attn")
    }
