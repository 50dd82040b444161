"""The tuned path: a timm ViT that can also return the moving average of its blocks' attention."""

from dataclasses import replace
from typing import Any, cast

import torch
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from audoformer.errors import InputError
from audoformer.models.architecture import Architecture
from audoformer.models.attention import (
    attend_by_products,
    attend_from_prefix,
    has_plain_attention,
    products_are_faster,
)
from audoformer.models.backbone import Backbone
from audoformer.models.heap import in_chunks
from audoformer_kernels import add_ema_norm

# What a head reads, and how many tokens wide that is. "timm" is the ViT's own pooling.
POOLINGS = {"timm": 1, "class": 1, "class+distillation": 2, "class+patches": 2}


def require_vit(backbone: Backbone, what: str) -> "ViTBackbone":
    if not isinstance(backbone, ViTBackbone):
        raise InputError(
            f"{what} reads the attention of a plain ViT, DeiT or DINOv2, "
            f"and this model is a {backbone.architecture.name}."
        )
    return backbone


def _attention_branch(block: Any, x: Tensor) -> Tensor:
    attention, x = block.attn, block.norm1(x)
    branch: Tensor = block.ls1(
        attend_by_products(attention, x) if products_are_faster(attention, x) else attention(x)
    )
    return branch


def _through(block: Any, x: Tensor) -> Tensor:
    if not products_are_faster(block.attn, x):
        return cast(Tensor, block(x))
    x = x + _attention_branch(block, x)
    return cast(Tensor, x + block.ls2(block.mlp(block.norm2(x))))


class ViTBackbone(Backbone):
    """Its frozen state is [B, parts, tokens, width]: the tokens and, for an ADM, the attention so far."""

    def __init__(
        self, vit: Any, architecture: Architecture, attention_decay: float, pooling: str = "timm"
    ) -> None:
        super().__init__(architecture)
        self.vit: Any = vit
        self.decay = attention_decay
        self.pooling = pooling
        self.embedding_width = POOLINGS[pooling] * self.width
        self.depth = len(vit.blocks)
        self.grid: int = vit.patch_embed.grid_size[0]
        """Patches along a side of the input."""
        self.first_captured = self.depth // 3
        self.antialias = True
        """Whether its library smooths the position embeddings when it resizes them."""
        self.keeps_attention = True
        """Whether the frozen state must serve `forward` too, and not `embed` alone."""

    @property
    def width(self) -> int:
        return int(self.vit.embed_dim)

    @property
    def positions(self) -> int:
        return int(self.grid**2 + self.vit.num_prefix_tokens)

    @property
    def state_shape(self) -> tuple[int, ...] | None:
        parts = 1 + (self.keeps_attention and self.frozen_blocks > self.first_captured)
        return (parts, self.positions, self.width) if self.frozen_blocks else None

    def resize(self, image_size: int) -> None:
        vit = self.vit
        patch = vit.patch_embed.patch_size[0]
        if image_size % patch:
            below = max(image_size // patch, 1) * patch
            raise InputError(
                f"--image-size {image_size} is not a multiple of this backbone's patch size, {patch}. "
                f"Try {below} or {below + patch}."
            )
        self.grid = image_size // patch
        if vit.dynamic_img_size:  # it resamples its positions as it runs
            return
        self.architecture = replace(
            self.architecture, arguments=self.architecture.arguments | {"img_size": image_size}
        )
        old_grid = list(vit.patch_embed.grid_size)
        vit.patch_embed.set_input_size(img_size=(image_size, image_size))
        if vit.pos_embed is not None:
            positions = resample_abs_pos_embed(
                vit.pos_embed.detach(),
                new_size=list(vit.patch_embed.grid_size),
                old_size=old_grid,
                num_prefix_tokens=0 if vit.no_embed_class else vit.num_prefix_tokens,
                antialias=self.antialias,
            )
            vit.pos_embed = nn.Parameter(positions.contiguous())

    def train_last(self, blocks: int | None) -> None:
        self.frozen_blocks = 0 if blocks is None else self.depth - blocks
        self.vit.requires_grad_(self.frozen_blocks == 0)
        for module in (self.vit.blocks[self.frozen_blocks :], self.vit.norm, self.vit.fc_norm):
            module.requires_grad_(True)

    def training_flops(self) -> float:
        return 6.0 * self.positions * sum(w.numel() for w in self.parameters() if w.requires_grad)

    def chunks(self, inputs: Tensor, from_state: bool = False) -> tuple[Tensor, ...]:
        widest = max(m.out_features for m in self.vit.blocks[-1].modules() if isinstance(m, nn.Linear))
        return (inputs,) if self.reference else in_chunks(inputs, self.positions * widest)

    def forward(self, inputs: Tensor, from_state: bool = False) -> tuple[Tensor, Tensor]:
        """The pooled token [B, width] and the global attention [B, width, H, W], of images or a state."""
        if from_state:
            x, acc = inputs[:, 0], inputs[:, 1] if inputs.shape[1] > 1 else None
        else:
            x, acc = self._patch_tokens(inputs), None
        x, acc = self._blocks(x, acc, self.frozen_blocks if from_state else 0, self.depth)
        assert acc is not None
        attention = acc[:, self.vit.num_prefix_tokens :] / (
            1 - self.decay ** (self.depth - self.first_captured)
        )
        return self._pool(x), attention.unflatten(1, (self.grid, self.grid)).permute(0, 3, 1, 2)

    def embed(self, inputs: Tensor, from_state: bool = False) -> Tensor:
        """The pooled token alone, which spares the capture and nearly all of the last block."""
        x = inputs[:, 0] if from_state else self._patch_tokens(inputs)
        for index in range(self.frozen_blocks if from_state else 0, self.depth):
            block = self.vit.blocks[index]
            if index == self.depth - 1 and self._reads_prefix_only and has_plain_attention(block.attn):
                count = self.vit.num_prefix_tokens
                x = x[:, :count] + block.ls1(attend_from_prefix(block.attn, block.norm1(x), count))
                x = x + block.ls2(block.mlp(block.norm2(x)))
            elif self._recomputes(index):
                x = checkpoint(_through, block, x, use_reentrant=False)
            else:
                x = _through(block, x)
        return self._pool(x)

    def frozen_state(self, images: Tensor) -> Tensor:
        if not self.keeps_attention:
            tokens = self._patch_tokens(images)
            for block in self.vit.blocks[: self.frozen_blocks]:
                tokens = _through(block, tokens)
            return tokens[:, None]
        x, acc = self._blocks(self._patch_tokens(images), None, 0, self.frozen_blocks)
        return torch.stack([x] if acc is None else [x, acc], dim=1)

    @property
    def _reads_prefix_only(self) -> bool:
        return self.vit.global_pool == "token" and self.pooling != "class+patches" and not self.reference

    def _recomputes(self, index: int) -> bool:
        return self.grad_checkpoint and index >= self.frozen_blocks and torch.is_grad_enabled()

    def _pool(self, x: Tensor) -> Tensor:
        x = self.vit.norm(x)
        if self.pooling == "class+patches":
            return torch.cat([x[:, 0], x[:, self.vit.num_prefix_tokens :].mean(dim=1)], dim=1)
        if self.pooling == "timm":
            pooled: Tensor = self.vit.forward_head(x, pre_logits=True)
            return pooled
        return x[:, : POOLINGS[self.pooling]].flatten(1)

    def _patch_tokens(self, images: Tensor) -> Tensor:
        x: Tensor = self.vit.norm_pre(self.vit._pos_embed(self.vit.patch_embed(images)))
        return x

    def _blocks(self, x: Tensor, acc: Tensor | None, start: int, stop: int) -> tuple[Tensor, Tensor | None]:
        for index in range(start, stop):
            if self._recomputes(index):
                x, acc = checkpoint(self._block, x, acc, index, use_reentrant=False)
            else:
                x, acc = self._block(x, acc, index)
        return x, acc

    def _block(self, x: Tensor, acc: Tensor | None, index: int) -> tuple[Tensor, Tensor | None]:
        block = self.vit.blocks[index]
        if index < self.first_captured:
            return _through(block, x), acc
        branch = _attention_branch(block, x)
        acc = torch.zeros_like(x) if acc is None else acc
        norm = block.norm2
        # Nothing reads the patches after the last block, so its MLP can skip them.
        short = index == self.depth - 1 and index >= self.frozen_blocks and self._reads_prefix_only
        if isinstance(norm, nn.LayerNorm) and not short and not self.reference:
            x, acc, normed = add_ema_norm(x, branch, acc, norm.weight, norm.bias, self.decay, norm.eps)
        else:
            kept = self.vit.num_prefix_tokens if short else None
            acc = self.decay * acc + (1 - self.decay) * branch.to(acc.dtype)
            x = x[:, :kept] + branch[:, :kept]
            normed = norm(x)
        return x + block.ls2(block.mlp(normed)), acc
