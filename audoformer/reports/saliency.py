"""Maps of where a Vision Transformer looks in an image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from audoformer.errors import InputError
from audoformer.models.network import AudoFormer
from audoformer.models.vit_backbone import ViTBackbone, require_vit

_RED = np.array([1.0, 0.1, 0.0])
_MOST_OPAQUE = 0.9


def grad_cam(model: AudoFormer, images: Tensor) -> np.ndarray:
    """Grad-CAM maps for each image's predicted class: [B, size, size], from 0 to 1."""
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
        weights, _ = _class_token_attention(attention, inputs[0])
        maps.append(weights.mean(dim=1)[:, vit.num_prefix_tokens :])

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

    Attention alone would mostly show the few background patches that a ViT uses as registers.
    """
    backbone = _vit(model)
    vit = backbone.vit
    layers = [block.attn for block in vit.blocks[backbone.first_captured :]]
    layer_inputs: list[Tensor] = []
    mixed_values: list[Tensor] = []

    def capture_values(_: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
        # In a frozen model the graph then starts here, and the earlier blocks keep no activations.
        mixed_values.append(inputs[0].requires_grad_())

    hooks = []
    for layer in layers:
        hooks.append(layer.register_forward_pre_hook(lambda _, inputs: layer_inputs.append(inputs[0])))
        hooks.append(layer.proj.register_forward_pre_hook(capture_values))
    try:
        _, logits = model.classify(backbone(images)[0])
    finally:
        for hook in hooks:
            hook.remove()
    gradients = torch.autograd.grad(logits.amax(dim=1).sum(), mixed_values)
    maps = []
    for layer, tokens, gradient in zip(layers, layer_inputs, gradients, strict=True):
        weights, values = _class_token_attention(layer, tokens)
        gradient_by_head = gradient[:, 0].unflatten(1, (layer.num_heads, -1))
        effect = torch.einsum("bhd,bthd->bht", gradient_by_head, values)
        maps.append((weights * effect).clamp(min=0).mean(dim=1)[:, vit.num_prefix_tokens :])
    return torch.stack(maps).sum(dim=0).unflatten(1, (backbone.grid,) * 2).cpu().numpy()


def attention_overlays(model: AudoFormer, pictures: Sequence[Image.Image], side: int) -> list[Image.Image]:
    """The crop that the model sees of each picture, in grey, and red where its `class_attention` is high."""
    overlays = []
    for picture in pictures:
        image = model.preprocess(picture)[None]
        crop = as_pictures(model, image)[0]
        attention = class_attention(model, image)[0]
        scaled = Image.fromarray((attention / max(attention.max(), 1e-30)).astype(np.float32))
        smooth = np.asarray(scaled.resize(crop.shape[1::-1], Image.Resampling.BICUBIC)).clip(0, 1)
        opacity = _MOST_OPAQUE * smooth[..., None]
        grey = crop.mean(axis=2, keepdims=True)
        overlay = Image.fromarray((255 * (opacity * _RED + (1 - opacity) * grey)).astype(np.uint8))
        overlays.append(overlay.resize((side, side)))
    return overlays


def as_pictures(model: AudoFormer, images: Tensor) -> list[np.ndarray]:
    """The crops that the model saw, as RGB arrays from 0 to 1."""
    pixels = images.permute(0, 2, 3, 1).cpu().numpy()
    preprocessing = model.preprocessing
    pixels = (pixels * preprocessing.std + preprocessing.mean).clip(0, 1)
    return list(pixels.repeat(3, axis=3) if pixels.shape[3] == 1 else pixels)


def _vit(model: AudoFormer) -> ViTBackbone:
    return require_vit(model.backbone, "This picture")


@torch.no_grad()
def _class_token_attention(attention: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The first token's attention weights in each head, [B, heads, tokens], and the values that they mix."""
    queries, keys, values = attention.qkv(tokens).unflatten(2, (3, attention.num_heads, -1)).unbind(2)
    scores = torch.einsum("bhd,bthd->bht", attention.q_norm(queries[:, 0]), attention.k_norm(keys))
    return (scores * attention.scale).softmax(dim=2), values
