"""Where a model looks."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from audoformer.errors import InputError
from audoformer.models.network import AudoFormer
from audoformer.models.vit_backbone import ViTBackbone, require_vit


def grad_cam(model: AudoFormer, images: Tensor) -> np.ndarray:
    """[B, size, size], from 0 to 1, for each image's predicted class."""
    try:
        from pytorch_grad_cam import GradCAM
    except ImportError as error:
        raise InputError("Grad-CAM needs the `figures` extra, or `pip install grad-cam`.") from error
    backbone = _vit(model)
    vit = backbone.vit

    def as_grid(tokens: Tensor) -> Tensor:
        return tokens[:, vit.num_prefix_tokens :].unflatten(1, (backbone.grid,) * 2).permute(0, 3, 1, 2)

    # After the last attention the class token no longer depends on the patches, so the layer is before it.
    with GradCAM(model, [vit.blocks[-1].norm1], reshape_transform=as_grid) as cam:
        return np.asarray(cam(images, None))


@torch.no_grad()
def attention_maps(model: AudoFormer, images: Tensor) -> np.ndarray:
    """[blocks + 1, B, H, W]: the class token's attention to each patch in every block, and last their fusion.

    The heads are averaged. The fusion weighs the blocks as the ADM's input does.
    """
    backbone = _vit(model)
    vit = backbone.vit
    maps = []

    def capture(attention: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
        maps.append(_first_tokens_attention(attention, inputs[0])[0].mean(dim=1)[:, vit.num_prefix_tokens :])

    hooks = [block.attn.register_forward_pre_hook(capture) for block in vit.blocks]
    try:
        backbone(images)
    finally:
        for hook in hooks:
            hook.remove()
    captured = torch.stack(maps[backbone.first_captured :])
    shares = backbone.decay ** torch.arange(len(captured), device=images.device).flip(0)
    fused = torch.einsum("l,lbt->bt", shares / shares.sum(), captured)
    return torch.stack([*maps, fused]).unflatten(2, (backbone.grid,) * 2).cpu().numpy()


def class_attention(model: AudoFormer, images: Tensor) -> np.ndarray:
    """[B, H, W]: the class token's attention to each patch, where more of it would raise the top logit.

    Attention alone mostly shows the few background patches that a ViT keeps its notes in.
    """
    backbone = _vit(model)
    vit = backbone.vit
    captured: list[tuple[Any, Tensor]] = []
    mixtures: list[Tensor] = []
    hooks = []
    for block in vit.blocks[backbone.first_captured :]:
        hooks.append(block.attn.register_forward_pre_hook(lambda layer, x: captured.append((layer, x[0]))))
        hooks.append(block.attn.proj.register_forward_pre_hook(lambda _, x: mixtures.append(x[0])))
    try:
        logits = model.classify(backbone(images.clone().requires_grad_())[0])[1]
    finally:
        for hook in hooks:
            hook.remove()
    maps = []
    for (attention, tokens), gradient in zip(
        captured, torch.autograd.grad(logits.amax(dim=1).sum(), mixtures), strict=True
    ):
        weights, values = _first_tokens_attention(attention, tokens)
        effect = torch.einsum("bhd,bthd->bht", gradient[:, 0].unflatten(1, (attention.num_heads, -1)), values)
        maps.append((weights * effect).clamp(min=0).mean(dim=1)[:, vit.num_prefix_tokens :])
    return torch.stack(maps).sum(dim=0).unflatten(1, (backbone.grid,) * 2).cpu().numpy()


def as_pictures(model: AudoFormer, images: Tensor) -> list[np.ndarray]:
    """The crops that the model saw, from 0 to 1."""
    pixels = images.permute(0, 2, 3, 1).cpu().numpy()
    how = model.preprocessing
    return list((pixels * how.std + how.mean).clip(0, 1).repeat(3 // len(how.mean), axis=3))


def _vit(model: AudoFormer) -> ViTBackbone:
    return require_vit(model.backbone, "This picture")


@torch.no_grad()
def _first_tokens_attention(attention: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Each head's weights, [B, heads, tokens], and the values that they mix."""
    queries, keys, values = attention.qkv(tokens).unflatten(2, (3, attention.num_heads, -1)).unbind(2)
    scores = torch.einsum("bhd,bthd->bht", attention.q_norm(queries[:, 0]), attention.k_norm(keys))
    return (scores * attention.scale).softmax(dim=2), values
