"""Attention for the first few tokens alone, without any other token's key or value.

A query is moved into the tokens' space, q . (W x) = (W^T q) . x, and the value projection is applied after
the weighted sum. The work is then that of a few tokens, not of all.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def has_plain_attention(attention: Any) -> bool:
    extras = (attention.q_norm, attention.k_norm, getattr(attention, "norm", None))
    return getattr(attention, "gate", None) is None and all(isinstance(m, nn.Identity | None) for m in extras)


def attend_from_prefix(attention: Any, x: Tensor, count: int) -> Tensor:
    """`attention(x)[:, :count]`, for timm's attention module."""
    heads, (to_query, to_key, to_value) = attention.num_heads, attention.qkv.weight.chunk(3)
    # The key's bias adds the same to every score, so the softmax cancels it.
    query_bias, _, value_bias = (None,) * 3 if attention.qkv.bias is None else attention.qkv.bias.chunk(3)
    queries = F.linear(x[:, :count], to_query, query_bias).unflatten(2, (heads, -1)) * attention.scale
    probes = torch.einsum("bqhd,hdw->bqhw", queries, to_key.unflatten(0, (heads, -1))).flatten(1, 2)
    mixed = ((probes @ x.mT).softmax(dim=2) @ x).unflatten(1, (count, heads))
    values = torch.einsum("bqhw,hdw->bqhd", mixed, to_value.unflatten(0, (heads, -1))).flatten(2)
    projected: Tensor = attention.proj(values if value_bias is None else values + value_bias)
    return projected
