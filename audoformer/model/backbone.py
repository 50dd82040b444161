"""A timm ViT that also returns the moving average of its blocks' attention."""

from typing import Any

import torch
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from audoformer.errors import InputError
from audoformer_kernels import add_ema_norm


class Backbone(nn.Module):
    """Runs in two parts, so that the output of the frozen one can be cached.

    Between them the state is one tensor, [B, parts, tokens, width]: the tokens and, once a captured block has
    run, the attention accumulator.
    """

    def __init__(self, vit: Any, attention_decay: float) -> None:
        super().__init__()
        self.vit: Any = vit
        self.decay = attention_decay
        self.depth = len(vit.blocks)
        self.first_captured = self.depth // 3
        self.frozen_blocks = 0
        self.reference = False
        self.grad_checkpoint = False

    @property
    def width(self) -> int:
        return int(self.vit.embed_dim)

    @property
    def tokens(self) -> int:
        return int(self.vit.patch_embed.num_patches + self.vit.num_prefix_tokens)

    @property
    def state_shape(self) -> tuple[int, int, int]:
        """Of one image, between the frozen blocks and the rest."""
        return 1 + (self.frozen_blocks > self.first_captured), self.tokens, self.width

    def resize(self, image_size: int, antialias: bool = True) -> None:
        vit = self.vit
        patch = vit.patch_embed.patch_size[0]
        if image_size % patch:
            below = max(image_size // patch, 1) * patch
            raise InputError(
                f"--image-size {image_size} is not a multiple of this backbone's patch size, {patch}. "
                f"Try {below} or {below + patch}."
            )
        old_grid = list(vit.patch_embed.grid_size)
        vit.patch_embed.set_input_size(img_size=(image_size, image_size))
        if vit.pos_embed is not None:
            positions = resample_abs_pos_embed(
                vit.pos_embed.detach(),
                new_size=list(vit.patch_embed.grid_size),
                old_size=old_grid,
                num_prefix_tokens=0 if vit.no_embed_class else vit.num_prefix_tokens,
                antialias=antialias,
            )
            vit.pos_embed = nn.Parameter(positions.contiguous())

    def train_last(self, blocks: int | None) -> None:
        """Freeze all that comes before the last `blocks` blocks. With None, or every block, nothing is."""
        if blocks is not None and blocks > self.depth:
            raise InputError(f"--train-blocks {blocks} is more than this backbone's {self.depth} blocks.")
        self.frozen_blocks = 0 if blocks is None else self.depth - blocks
        self.vit.requires_grad_(self.frozen_blocks == 0)
        for module in (self.vit.blocks[self.frozen_blocks :], self.vit.norm, self.vit.fc_norm):
            module.requires_grad_(True)

    def forward(self, inputs: Tensor, from_state: bool = False) -> tuple[Tensor, Tensor]:
        """The pooled token [B, width] and the global attention [B, width, H, W], of images or a state."""
        if from_state:
            x, acc = inputs[:, 0], inputs[:, 1] if inputs.shape[1] > 1 else None
        else:
            x, acc = self._embed(inputs), None
        x, acc = self._blocks(x, acc, self.frozen_blocks if from_state else 0, self.depth)
        assert acc is not None
        pooled = self.vit.forward_head(self.vit.norm(x), pre_logits=True)
        attention = acc[:, self.vit.num_prefix_tokens :] / (
            1 - self.decay ** (self.depth - self.first_captured)
        )
        return pooled, attention.unflatten(1, self.vit.patch_embed.grid_size).permute(0, 3, 1, 2)

    def frozen_state(self, images: Tensor) -> Tensor:
        x, acc = self._blocks(self._embed(images), None, 0, self.frozen_blocks)
        return torch.stack([x] if acc is None else [x, acc], dim=1)

    def _embed(self, images: Tensor) -> Tensor:
        x: Tensor = self.vit.norm_pre(self.vit._pos_embed(self.vit.patch_embed(images)))
        return x

    def _blocks(self, x: Tensor, acc: Tensor | None, start: int, stop: int) -> tuple[Tensor, Tensor | None]:
        for index in range(start, stop):
            if self.grad_checkpoint and index >= self.frozen_blocks and torch.is_grad_enabled():
                x, acc = checkpoint(self._block, x, acc, index, use_reentrant=False)
            else:
                x, acc = self._block(x, acc, index)
        return x, acc

    def _block(self, x: Tensor, acc: Tensor | None, index: int) -> tuple[Tensor, Tensor | None]:
        block = self.vit.blocks[index]
        if index < self.first_captured:
            return block(x), acc
        branch = block.ls1(block.attn(block.norm1(x)))
        acc = torch.zeros_like(x) if acc is None else acc
        norm = block.norm2
        # Nothing reads the patches after the last block, so its MLP can skip them.
        last = index == self.depth - 1 and index >= self.frozen_blocks
        short = last and self.vit.global_pool == "token" and not self.reference
        if isinstance(norm, nn.LayerNorm) and not short and not self.reference:
            x, acc, normed = add_ema_norm(x, branch, acc, norm.weight, norm.bias, self.decay, norm.eps)
        else:
            kept = self.vit.num_prefix_tokens if short else None
            acc = self.decay * acc + (1 - self.decay) * branch.to(acc.dtype)
            x = x[:, :kept] + branch[:, :kept]
            normed = norm(x)
        return x + block.ls2(block.mlp(normed)), acc
