"""Translate a `transformers` ViT, DeiT or DINOv2 into timm's terms."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from audoformer.errors import InputError
from audoformer.model.architecture import Architecture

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
    r"^encoder\.layer\.": "blocks.",
    r"\.layernorm_before\.": ".norm1.",
    r"\.layernorm_after\.": ".norm2.",
    r"\.attention\.attention\.": ".attn.",
    r"\.attention\.output\.dense\.": ".attn.proj.",
    r"\.(intermediate\.dense|mlp\.weights_in)\.": ".mlp.fc1.",
    r"\.(output\.dense|mlp\.weights_out)\.": ".mlp.fc2.",
    r"\.layer_scale(\d)\.lambda1": r".ls\1.gamma",
}
_UNUSED = re.compile(r"embeddings\.mask_token|pooler\.|(\w+_)?classifier\.")


def architecture_of(config: Mapping[str, Any]) -> Architecture:
    kind = config.get("model_type")
    if kind not in _TIMM_NAMES:
        raise InputError(f"its type is '{kind}', and only ViT, DeiT and DINOv2 can be a backbone.")
    if config.get("hidden_act", "gelu") != "gelu" or config.get("num_channels", 3) != 3:
        raise InputError("only models with GELU and three input channels are supported.")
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
    # timm truncates width * ratio; the half keeps rounding from costing a unit.
    arguments["mlp_ratio"] = hidden // width if hidden % width == 0 else (hidden + 0.5) / width
    if kind == "dinov2_with_registers":
        arguments |= {"reg_tokens": config["num_register_tokens"], "no_embed_class": True}
    return Architecture(name, arguments)


def antialiases_positions(config: Mapping[str, Any]) -> bool:
    """Whether `transformers` smooths this model's position embeddings when it resizes them."""
    return bool(config["model_type"] == "dinov2_with_registers")


def to_timm_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    state = {}
    for key, tensor in weights.items():
        for pattern, replacement in _RENAMES.items():
            key = re.sub(pattern, replacement, key)
        if not _UNUSED.match(key):
            state[key] = tensor
    for key in [key for key in state if ".attn.query." in key]:
        parts = [state.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        state[key.replace("query", "qkv")] = torch.cat(parts)
    if "reg_token" in state:
        # Registers have no position, so timm keeps positions for the patches alone.
        state["cls_token"] = state["cls_token"] + state["pos_embed"][:, :1]
        state["pos_embed"] = state["pos_embed"][:, 1:]
    return state
