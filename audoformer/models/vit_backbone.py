"""A backbone for timm's plain ViTs, which runs their blocks itself.

That lets it skip work that the head never reads, and return the paper's global attention for the ADM: an
exponential moving average of the attention outputs of the later blocks.
"""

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
    """The backbone, if it is a ViT. `what` names the feature that needs one."""
    if not isinstance(backbone, ViTBackbone):
        raise InputError(
            f"{what} reads the attention of a plain ViT, DeiT or DINOv2, "
            f"and this model is a {backbone.architecture.name}."
        )
    return backbone


def _attention_branch(block: Any, x: Tensor) -> Tensor:
    """What the block's attention adds to the tokens."""
    x = block.norm1(x)
    attended = attend_by_products(block.attn, x) if products_are_faster(block.attn, x) else block.attn(x)
    branch: Tensor = block.ls1(attended)
    return branch


def _run_block(block: Any, x: Tensor) -> Tensor:
    if not products_are_faster(block.attn, x):
        return cast(Tensor, block(x))
    x = x + _attention_branch(block, x)
    return cast(Tensor, x + block.ls2(block.mlp(block.norm2(x))))


class ViTBackbone(Backbone):
    """Its frozen state is [B, 1 or 2, tokens, width]: the tokens and, for an ADM, the attention so far."""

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
        """The first block whose attention enters the average."""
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
        if not self.frozen_blocks:
            return None
        has_attention = self.keeps_attention and self.frozen_blocks > self.first_captured
        return (2 if has_attention else 1, self.positions, self.width)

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
        # For each weight and token: a multiplication and an addition, once forward and twice backward.
        return 6.0 * self.positions * sum(w.numel() for w in self.parameters() if w.requires_grad)

    def chunks(self, inputs: Tensor, from_state: bool = False) -> tuple[Tensor, ...]:
        widest = max(m.out_features for m in self.vit.blocks[-1].modules() if isinstance(m, nn.Linear))
        return (inputs,) if self.reference else in_chunks(inputs, 4 * self.positions * widest)

    def forward(self, inputs: Tensor, from_state: bool = False) -> tuple[Tensor, Tensor]:
        """The pooled token [B, width] and the global attention [B, width, H, W], of images or a state."""
        if from_state:
            average = inputs[:, 1] if inputs.shape[1] > 1 else None
            x, average = self._blocks(inputs[:, 0], average, self.frozen_blocks, self.depth)
        else:
            x, average = self._blocks(self._patch_tokens(inputs), None, 0, self.depth)
        assert average is not None
        # The average starts from zeros, so it is divided by the sum of its weights, as in Adam.
        total_weight = 1 - self.decay ** (self.depth - self.first_captured)
        attention = average[:, self.vit.num_prefix_tokens :] / total_weight
        return self._pool(x), attention.unflatten(1, (self.grid, self.grid)).permute(0, 3, 1, 2)

    def embed(self, inputs: Tensor, from_state: bool = False) -> Tensor:
        """The pooled token alone. This needs no attention average, and skips most of the last block."""
        x = inputs[:, 0] if from_state else self._patch_tokens(inputs)
        for index in range(self.frozen_blocks if from_state else 0, self.depth):
            block = self.vit.blocks[index]
            if index == self.depth - 1 and self._reads_prefix_only and has_plain_attention(block.attn):
                count = self.vit.num_prefix_tokens
                x = x[:, :count] + block.ls1(attend_from_prefix(block.attn, block.norm1(x), count))
                x = x + block.ls2(block.mlp(block.norm2(x)))
            elif self._recomputes(index):
                x = checkpoint(_run_block, block, x, use_reentrant=False)
            else:
                x = _run_block(block, x)
        return self._pool(x)

    def frozen_state(self, images: Tensor) -> Tensor:
        if not self.keeps_attention:
            tokens = self._patch_tokens(images)
            for block in self.vit.blocks[: self.frozen_blocks]:
                tokens = _run_block(block, tokens)
            return tokens[:, None]
        x, average = self._blocks(self._patch_tokens(images), None, 0, self.frozen_blocks)
        return torch.stack([x] if average is None else [x, average], dim=1)

    @property
    def _reads_prefix_only(self) -> bool:
        """Whether the head reads only the tokens before the patches, such as the class token."""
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

    def _blocks(
        self, x: Tensor, average: Tensor | None, start: int, stop: int
    ) -> tuple[Tensor, Tensor | None]:
        for index in range(start, stop):
            if self._recomputes(index):
                x, average = checkpoint(self._block, x, average, index, use_reentrant=False)
            else:
                x, average = self._block(x, average, index)
        return x, average

    def _block(self, x: Tensor, average: Tensor | None, index: int) -> tuple[Tensor, Tensor | None]:
        """Run one block, and add its attention to the average."""
        block = self.vit.blocks[index]
        if index < self.first_captured:
            return _run_block(block, x), average
        branch = _attention_branch(block, x)
        average = torch.zeros_like(x) if average is None else average
        norm = block.norm2
        # Nothing reads the patches after the last block, so its MLP can skip them.
        skips_patches = index == self.depth - 1 and index >= self.frozen_blocks and self._reads_prefix_only
        if isinstance(norm, nn.LayerNorm) and not skips_patches and not self.reference:
            x, average, normed = add_ema_norm(
                x, branch, average, norm.weight, norm.bias, self.decay, norm.eps
            )
        else:
            kept = self.vit.num_prefix_tokens if skips_patches else None
            average = self.decay * average + (1 - self.decay) * branch.to(average.dtype)
            x = x[:, :kept] + branch[:, :kept]
            normed = norm(x)
        return x + block.ls2(block.mlp(normed)), average
