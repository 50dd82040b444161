"""Where a model looks."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from audoformer.errors import InputError
from audoformer.model.network import AudoFormer


def grad_cam(model: AudoFormer, images: Tensor) -> np.ndarray:
    """[B, size, size], from 0 to 1, for each image's predicted class."""
    try:
        from pytorch_grad_cam import GradCAM
    except ImportError as error:
        raise InputError("Grad-CAM needs the `figures` extra, or `pip install grad-cam`.") from error
    vit = model.backbone.vit

    def as_grid(tokens: Tensor) -> Tensor:
        return tokens[:, vit.num_prefix_tokens :].unflatten(1, vit.patch_embed.grid_size).permute(0, 3, 1, 2)

    # After the last attention the class token no longer depends on the patches, so the layer is before it.
    with GradCAM(model, [vit.blocks[-1].norm1], reshape_transform=as_grid) as cam:
        return np.asarray(cam(images, None))


@torch.no_grad()
def attention_maps(model: AudoFormer, images: Tensor) -> np.ndarray:
    """[blocks + 1, B, H, W]: the class token's attention to each patch in every block, and last their fusion.

    The heads are averaged. The fusion weighs the blocks as the ADM's input does.
    """
    backbone, vit = model.backbone, model.backbone.vit
    maps = []

    def capture(attention: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
        maps.append(_first_tokens_attention(attention, inputs[0])[:, vit.num_prefix_tokens :])

    hooks = [block.attn.register_forward_pre_hook(capture) for block in vit.blocks]
    try:
        backbone(images)
    finally:
        for hook in hooks:
            hook.remove()
    captured = torch.stack(maps[backbone.first_captured :])
    shares = backbone.decay ** torch.arange(len(captured), device=images.device).flip(0)
    fused = torch.einsum("l,lbt->bt", shares / shares.sum(), captured)
    return torch.stack([*maps, fused]).unflatten(2, vit.patch_embed.grid_size).cpu().numpy()


def _first_tokens_attention(attention: Any, tokens: Tensor) -> Tensor:
    queries, keys, _ = attention.qkv(tokens).unflatten(2, (3, attention.num_heads, -1)).unbind(2)
    scores = torch.einsum("bhd,bthd->bht", attention.q_norm(queries[:, 0]), attention.k_norm(keys))
    return (scores * attention.scale).softmax(dim=2).mean(dim=1)
