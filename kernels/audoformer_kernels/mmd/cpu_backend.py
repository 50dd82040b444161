"""The `cpu` back end: a binding of the C++ MMD in `csrc/`."""

import torch
from torch import Tensor

from ..cpp import address, call
from .pair_weights import Labels, PairWeights

_PLAIN = PairWeights()


def run(
    x: Tensor,
    y: Tensor,
    pairs: PairWeights | Labels,
    bandwidths: Tensor | None,
    weights: Tensor | None,
    need_grad_x: bool,
    need_grad_y: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """See `reference.run`."""
    bf16_rows = x.dtype == torch.bfloat16
    x = x.float().contiguous()
    y = y.float().contiguous()
    loss = x.new_empty(())
    grad_x = torch.empty_like(x) if need_grad_x else None
    grad_y = torch.empty_like(y) if need_grad_y else None
    x_labels = y_labels = None
    if isinstance(pairs, Labels):
        x_labels = pairs.x.long().contiguous()
        y_labels = pairs.y.long().contiguous()
        pairs = _PLAIN
    # The fields of `MmdCall` in csrc/mmd.h.
    call(
        "audoformer_mmd",
        x.data_ptr(),
        y.data_ptr(),
        x.shape[0],
        y.shape[0],
        x.shape[1],
        address(x_labels),
        address(y_labels),
        x_labels is not None,
        address(pairs.coefficients),
        1 if pairs.coefficients is None else pairs.coefficients.shape[1],
        address(pairs.counted),
        address(pairs.order),
        address(pairs.group_starts),
        address(pairs.group_ends),
        pairs.unbiased,
        address(bandwidths),
        address(weights),
        0 if bandwidths is None else bandwidths.shape[0],
        loss.data_ptr(),
        address(grad_x),
        address(grad_y),
        bf16_rows=bf16_rows,
    )
    return loss, grad_x, grad_y
