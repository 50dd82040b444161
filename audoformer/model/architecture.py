"""A description of a timm ViT that is enough to build it again, offline."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import timm
import torch
from timm.layers import LayerNorm
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor

from audoformer.errors import InputError, some_of

# timm's builders also take arguments that load files or modules, which a config file must not reach.
_SHAPE_ARGUMENTS = {
    "class_token",
    "depth",
    "embed_dim",
    "fc_norm",
    "global_pool",
    "img_size",
    "in_chans",
    "init_values",
    "mlp_ratio",
    "no_embed_class",
    "norm_eps",
    "num_heads",
    "patch_size",
    "pre_norm",
    "qk_norm",
    "qkv_bias",
    "reg_tokens",
}
_VIT_MODULES = ["vision_transformer", "deit"]


@dataclass(frozen=True)
class Architecture:
    name: str
    """A name in timm's registry."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """Where the model departs from that entry."""

    def __post_init__(self) -> None:
        if not timm.models.is_model_in_modules(self.name, _VIT_MODULES):
            raise InputError(
                f"'{self.name}' is not one of timm's plain ViT, DeiT or DINOv2 architectures, such as "
                "vit_base_patch16_224. A Hugging Face name has its owner too, as in facebook/dinov2-small."
            )
        if unknown := sorted(self.arguments.keys() - _SHAPE_ARGUMENTS):
            raise InputError(f"The architecture '{self.name}' has unsupported arguments: {unknown}.")

    def build(self, pretrained: bool = False) -> VisionTransformer:
        """The headless ViT; `pretrained` asks timm for the weights of `name`."""
        arguments = dict(self.arguments)
        if "norm_eps" in arguments:
            arguments["norm_layer"] = partial(LayerNorm, eps=arguments.pop("norm_eps"))
        vit = timm.create_model(self.name, pretrained=pretrained, num_classes=0, **arguments)
        if not isinstance(vit, VisionTransformer) or any(type(block) is not Block for block in vit.blocks):
            raise InputError(f"'{self.name}' lacks the plain ViT blocks whose attention AudoFormer captures.")
        if vit.patch_embed.proj.in_channels != 3:
            raise InputError(f"'{self.name}' does not take three input channels.")
        return vit

    def filled(self, weights: Mapping[str, Tensor]) -> VisionTransformer:
        """The headless ViT with a copy of these weights."""
        with torch.device("meta"):  # drawing ViT-B's random weights takes longer than reading its real ones
            vit = self.build()
        shapes = [
            {(key, tensor.shape) for key, tensor in state.items()} for state in (vit.state_dict(), weights)
        ]
        if odd := sorted({key for key, _ in shapes[0] ^ shapes[1]}):
            raise InputError(f"its weights do not match its architecture, at {some_of(odd, 3)}.")
        copies = {key: value.to("cpu", torch.float32, copy=True) for key, value in weights.items()}
        vit.load_state_dict(copies, assign=True)
        return vit


def ratio_for(hidden: int, width: int) -> float:
    """timm truncates width * ratio; the half keeps rounding from costing a unit."""
    return hidden // width if hidden % width == 0 else (hidden + 0.5) / width
