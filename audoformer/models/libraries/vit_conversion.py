"""Convert a `transformers` ViT, DeiT or DINOv2 to timm's form, which `ViTBackbone` runs, and back."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from audoformer.models.architecture import Architecture
from audoformer.models.libraries.state_dicts import renamed

# The two heads of a distilled ViT in each library. timm's other ViTs have only the first.
TIMM_HEADS = ("head", "head_dist")
DISTILLED_HEADS = ("cls_classifier", "distillation_classifier")
_FAMILIES = {"vit": "ViT", "deit": "DeiT", "dinov2": "Dinov2", "dinov2_with_registers": "Dinov2WithRegisters"}
_TIMM_NAMES = {
    "vit": "vit_base_patch16_224",
    "deit": "deit_base_distilled_patch16_224",
    "dinov2": "vit_small_patch14_dinov2",
    "dinov2_with_registers": "vit_small_patch14_dinov2",
}
_TO_TIMM = {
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
# The layers that timm fuses, each with its parts in `transformers`.
_FUSED = {"qkv": ("query", "key", "value"), "fc1": ("gate_proj", "up_proj")}
_FROM_TIMM = {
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
_VIT_FROM_TIMM = {
    r"\.norm1\.": ".layernorm_before.",
    r"\.norm2\.": ".layernorm_after.",
    r"\.mlp\.fc1\.": ".intermediate.dense.",
    r"\.mlp\.fc2\.": ".output.dense.",
}
_SWIGLU_FROM_TIMM = {r"\.fc1\.": ".weights_in.", r"\.fc2\.": ".weights_out."}
_UNUSED = re.compile(r"embeddings\.mask_token|pooler\.|(\w+_)?classifier\.")


def is_dinov2(config: Mapping[str, Any]) -> bool:
    return bool(config["model_type"].startswith("dinov2"))


def is_convertible(config: Mapping[str, Any]) -> bool:
    """Whether timm has a ViT that computes the same as the model of this config."""
    square = all(isinstance(config.get(key), int) for key in ("image_size", "patch_size"))
    return config["model_type"] in _TIMM_NAMES and config["hidden_act"] == "gelu" and square


def architecture_of(config: Mapping[str, Any]) -> Architecture:
    """The timm architecture for a `transformers` config."""
    name = _TIMM_NAMES[config["model_type"]]
    width = config["hidden_size"]
    arguments = {
        "img_size": config["image_size"],
        "patch_size": config["patch_size"],
        "embed_dim": width,
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "qkv_bias": config.get("qkv_bias", True),
        "norm_eps": config["layer_norm_eps"],
    }
    hidden = int(width * config["mlp_ratio"]) if is_dinov2(config) else config["intermediate_size"]
    if config.get("use_swiglu_ffn"):
        name = "vit_giant_patch14_dinov2"
        hidden = 2 * 8 * math.ceil(int(hidden * 2 / 3) / 8)  # a gate and a value, each a multiple of 8 wide
    arguments["mlp_ratio"] = mlp_ratio(hidden, width)
    if config["num_channels"] != 3:
        arguments["in_chans"] = config["num_channels"]
    if config["model_type"] == "dinov2_with_registers":
        arguments |= {"reg_tokens": config["num_register_tokens"], "no_embed_class": True}
    return Architecture(name, arguments)


def mlp_ratio(hidden: int, width: int) -> float:
    """The ratio from which timm gets this hidden width. It rounds down, so an inexact one aims higher."""
    return hidden // width if hidden % width == 0 else (hidden + 0.5) / width


def antialiases_positions(config: Mapping[str, Any]) -> bool:
    """Whether `transformers` smooths this model's position embeddings when it resizes them."""
    return bool(config["model_type"] == "dinov2_with_registers")


def positions_at_own_size(positions: Tensor, config: Mapping[str, Any]) -> Tensor:
    """Enlarge a DINOv2's position embeddings to the size in its config.

    DINOv2 shrinks them to the input's size as it runs. They are enlarged so that this gives `positions`.
    """
    small = math.isqrt(positions.shape[1] - 1)
    large = config["image_size"] // config["patch_size"]
    if small >= large:
        return positions

    def resampling(old: int, new: int, antialias: bool) -> Tensor:
        """Bicubic resampling along one axis, as a [new, old] matrix."""
        identity = torch.eye(old)[None, None]
        return F.interpolate(identity, (new, old), mode="bicubic", antialias=antialias)[0, 0]

    down = resampling(large, small, antialiases_positions(config))
    up = resampling(small, large, False)
    exact = up @ torch.linalg.inv(down @ up)
    grid = torch.einsum("ah,bw,hwc->abc", exact, exact, positions[0, 1:].unflatten(0, (small, small)))
    return torch.cat([positions[:, :1], grid.flatten(0, 1)[None]], dim=1)


def class_name(config: Mapping[str, Any], with_teacher: bool) -> str:
    """The name of the `transformers` classifier for this config."""
    name = f"{_FAMILIES[config['model_type']]}ForImageClassification"
    return f"{name}WithTeacher" if with_teacher else name


def to_timm_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights of a `transformers` ViT under timm's names, without the head."""
    state = {renamed(key, _TO_TIMM): weight for key, weight in weights.items()}
    state = {name: weight for name, weight in state.items() if not _UNUSED.match(name)}
    for whole, parts in _FUSED.items():
        for key in [key for key in state if f".{parts[0]}." in key]:
            tensors = [state.pop(key.replace(parts[0], part)) for part in parts]
            state[key.replace(parts[0], whole)] = torch.cat(tensors)
    if "reg_token" in state:
        # Registers have no position, so timm keeps positions for the patches alone.
        state["cls_token"] = state["cls_token"] + state["pos_embed"][:, :1]
        state["pos_embed"] = state["pos_embed"][:, 1:]
    return state


def from_timm_weights(weights: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    """The inverse of `to_timm_weights`."""
    state = dict(weights)
    renames = dict(_FROM_TIMM)
    if is_dinov2(config):
        state["embeddings.mask_token"] = torch.zeros(1, config["hidden_size"])
        renames |= _SWIGLU_FROM_TIMM if config.get("use_swiglu_ffn") else {}
    else:
        renames |= _VIT_FROM_TIMM
    if "reg_token" in state:
        state["pos_embed"] = F.pad(state["pos_embed"], (0, 0, 1, 0))
    for key in [key for key in state if ".qkv." in key]:
        for part, tensor in zip(("query", "key", "value"), state.pop(key).chunk(3), strict=True):
            state[key.replace("attn.qkv", f"attention.attention.{part}")] = tensor.clone()
    return {f"{config['model_type']}.{renamed(key, renames)}": tensor for key, tensor in state.items()}
