"""Faster ways to compute what timm's attention module does, from its weights."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MOST_TOKENS = 512  # with more, the scores outgrow the MLP's activations


def has_plain_attention(attention: Any) -> bool:
    """Whether it has no gate and no inner norms, which the functions here would leave out."""
    extras = (attention.q_norm, attention.k_norm, getattr(attention, "norm", None))
    return getattr(attention, "gate", None) is None and all(isinstance(m, nn.Identity | None) for m in extras)


def products_are_faster(attention: Any, x: Tensor) -> bool:
    """Whether to use `attend_by_products`.

    In bf16 on a CPU, torch's fused attention takes two to seven times as long, forward and backward.
    """
    is_cpu_autocast = x.is_cpu and torch.is_autocast_enabled("cpu")
    return is_cpu_autocast and x.shape[1] <= _MOST_TOKENS and has_plain_attention(attention)


def attend_by_products(attention: Any, x: Tensor) -> Tensor:
    """`attention(x)`, by plain matrix products."""
    queries, keys, values = attention.qkv(x).unflatten(2, (3, attention.num_heads, -1)).permute(2, 0, 3, 1, 4)
    # Centring the keys does not change the softmax. It makes the scores small, so bf16 rounds them less.
    keys = keys - keys.detach().mean(dim=2, keepdim=True)
    mixed = ((queries * attention.scale) @ keys.mT).softmax(dim=3) @ values
    projected: Tensor = attention.proj(mixed.transpose(1, 2).flatten(2))
    return projected


def attend_from_prefix(attention: Any, x: Tensor, count: int) -> Tensor:
    """`attention(x)[:, :count]`, without any other token's key or value.

    A query is moved into the tokens' space, q . (W x) = (W^T q) . x, and the value projection is applied
    after the weighted sum. The work is then that of a few tokens, not of all.
    """
    heads = attention.num_heads
    to_query, to_key, to_value = attention.qkv.weight.chunk(3)
    # The key's bias adds the same to every score, so the softmax cancels it.
    query_bias, _, value_bias = (None,) * 3 if attention.qkv.bias is None else attention.qkv.bias.chunk(3)
    queries = F.linear(x[:, :count], to_query, query_bias).unflatten(2, (heads, -1)) * attention.scale
    moved_queries = torch.einsum("bqhd,hdw->bqhw", queries, to_key.unflatten(0, (heads, -1))).flatten(1, 2)
    mixed = ((moved_queries @ x.mT).softmax(dim=2) @ x).unflatten(1, (count, heads))
    values = torch.einsum("bqhw,hdw->bqhd", mixed, to_value.unflatten(0, (heads, -1))).flatten(2)
    projected: Tensor = attention.proj(values if value_bias is None else values + value_bias)
    return projected
