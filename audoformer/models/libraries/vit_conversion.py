"""Translate a `transformers` ViT, DeiT or DINOv2 into timm's terms, for the tuned path, and back."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.models.architecture import Architecture
from audoformer.models.libraries.state_dicts import renamed
from audoformer.models.libraries.timm_models import ratio_for

WITH_TEACHER = ("cls_classifier", "distillation_classifier")
_FAMILIES = {"vit": "ViT", "deit": "DeiT", "dinov2": "Dinov2", "dinov2_with_registers": "Dinov2WithRegisters"}
_TIMM_NAMES = {
    "vit": "vit_base_patch16_224",
    "deit": "deit_base_distilled_patch16_224",
    "dinov2": "vit_small_patch14_dinov2",
    "dinov2_with_registers": "vit_small_patch14_dinov2",
}
_RENAMES = {
    r"^(vit|deit|dinov2|dinov2_with_registers)\.": "",
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.distillation_token": "dist_token",
    r"^embeddings\.register_tokens": "reg_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^layernorm\.": "norm.",
    r"^(encoder\.layer|layers)\.": "blocks.",
    r"\.layernorm_before\.": ".norm1.",
    r"\.layernorm_after\.": ".norm2.",
    r"\.attention\.attention\.": ".attn.",
    r"\.attention\.(output\.dense|o_proj)\.": ".attn.proj.",
    # transformers 5 names its modules otherwise than its files do, and `state_dict()` has the modules' names.
    r"\.attention\.q_proj\.": ".attn.query.",
    r"\.attention\.k_proj\.": ".attn.key.",
    r"\.attention\.v_proj\.": ".attn.value.",
    r"\.(intermediate\.dense|mlp\.weights_in)\.": ".mlp.fc1.",
    r"\.(output\.dense|mlp\.weights_out|mlp\.down_proj)\.": ".mlp.fc2.",
    r"\.layer_scale(\d)\.lambda1": r".ls\1.gamma",
}
_JOINED = {"qkv": ("query", "key", "value"), "fc1": ("gate_proj", "up_proj")}
_RENAMES_BACK = {
    r"^cls_token": "embeddings.cls_token",
    r"^dist_token": "embeddings.distillation_token",
    r"^reg_token": "embeddings.register_tokens",
    r"^pos_embed": "embeddings.position_embeddings",
    r"^patch_embed\.proj": "embeddings.patch_embeddings.projection",
    r"^norm\.": "layernorm.",
    r"^blocks\.": "encoder.layer.",
    r"\.attn\.proj\.": ".attention.output.dense.",
    r"\.ls(\d)\.gamma": r".layer_scale\1.lambda1",
}
_VIT_BACK = {
    r"\.norm1\.": ".layernorm_before.",
    r"\.norm2\.": ".layernorm_after.",
    r"\.mlp\.fc1\.": ".intermediate.dense.",
    r"\.mlp\.fc2\.": ".output.dense.",
}
_SWIGLU_BACK = {r"\.fc1\.": ".weights_in.", r"\.fc2\.": ".weights_out."}
_UNUSED = re.compile(r"embeddings\.mask_token|pooler\.|(\w+_)?classifier\.")


def is_convertible(config: Mapping[str, Any]) -> bool:
    square = all(isinstance(config.get(key), int) for key in ("image_size", "patch_size"))
    return config["model_type"] in _TIMM_NAMES and config["hidden_act"] == "gelu" and square


def architecture_of(config: Mapping[str, Any]) -> Architecture:
    kind = config["model_type"]
    name, width = _TIMM_NAMES[kind], config["hidden_size"]
    arguments = {
        "img_size": config["image_size"],
        "patch_size": config["patch_size"],
        "embed_dim": width,
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "qkv_bias": config.get("qkv_bias", True),
        "norm_eps": config["layer_norm_eps"],
    }
    hidden = int(width * config["mlp_ratio"]) if kind.startswith("dinov2") else config["intermediate_size"]
    if config.get("use_swiglu_ffn"):
        name, hidden = "vit_giant_patch14_dinov2", 2 * ((int(hidden * 2 / 3) + 7) // 8 * 8)
    arguments["mlp_ratio"] = ratio_for(hidden, width)
    if config["num_channels"] != 3:
        arguments["in_chans"] = config["num_channels"]
    if kind == "dinov2_with_registers":
        arguments |= {"reg_tokens": config["num_register_tokens"], "no_embed_class": True}
    return Architecture(name, arguments)


def antialiases_positions(config: Mapping[str, Any]) -> bool:
    """Whether `transformers` smooths this model's position embeddings when it resizes them."""
    return bool(config["model_type"] == "dinov2_with_registers")


def at_own_size(positions: Tensor, config: Mapping[str, Any]) -> Tensor:
    """A DINOv2's position embeddings for its config's size, which it shrinks to these as it runs."""
    small, large = math.isqrt(positions.shape[1] - 1), config["image_size"] // config["patch_size"]
    if small >= large:
        return positions

    def resampling(old: int, new: int, antialias: bool) -> Tensor:
        return F.interpolate(torch.eye(old)[None, None], (new, old), mode="bicubic", antialias=antialias)[
            0, 0
        ]

    down, up = resampling(large, small, antialiases_positions(config)), resampling(small, large, False)
    exact = up @ torch.linalg.inv(down @ up)
    grid = torch.einsum("ah,bw,hwc->abc", exact, exact, positions[0, 1:].unflatten(0, (small, small)))
    return torch.cat([positions[:, :1], grid.flatten(0, 1)[None]], dim=1)


def class_name(config: Mapping[str, Any], with_teacher: bool) -> str:
    return f"{_FAMILIES[config['model_type']]}ForImageClassification" + "WithTeacher" * with_teacher


def to_timm_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    state = {name: w for key, w in weights.items() if not _UNUSED.match(name := renamed(key, _RENAMES))}
    for whole, parts in _JOINED.items():
        for key in [key for key in state if f".{parts[0]}." in key]:
            tensors = [state.pop(key.replace(parts[0], part)) for part in parts]
            state[key.replace(parts[0], whole)] = torch.cat(tensors)
    if "reg_token" in state:
        # Registers have no position, so timm keeps positions for the patches alone.
        state["cls_token"] = state["cls_token"] + state["pos_embed"][:, :1]
        state["pos_embed"] = state["pos_embed"][:, 1:]
    return state


def from_timm_weights(weights: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    kind = config["model_type"]
    state, renames = dict(weights), dict(_RENAMES_BACK)
    if kind.startswith("dinov2"):
        state["embeddings.mask_token"] = torch.zeros(1, config["hidden_size"])
        renames |= _SWIGLU_BACK if config.get("use_swiglu_ffn") else {}
    else:
        renames |= _VIT_BACK
    if "reg_token" in state:
        state["pos_embed"] = F.pad(state["pos_embed"], (0, 0, 1, 0))
    for key in [key for key in state if ".qkv." in key]:
        for part, tensor in zip(("query", "key", "value"), state.pop(key).chunk(3), strict=True):
            state[key.replace("attn.qkv", f"attention.attention.{part}")] = tensor.clone()
    return {f"{kind}.{renamed(key, renames)}": tensor for key, tensor in state.items()}
