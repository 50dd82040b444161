"""`add_ema_norm` as one Triton kernel forward and one backward.

Both are bound by memory, so the backward recomputes each row's mean and deviation from the saved sum.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from audoformer_kernels.triton_support import launching_on, power_of_two

# Backward programs, each with its own partial sum of the weight and bias gradients. It is fixed rather than
# read from the card, so that the order of addition is too.
_MAX_PARTIAL_SUMS = 1024
_SHRINK = tl.constexpr(2.0**-80)
_WIDEST_WITH_SPARE_REGISTERS = tl.constexpr(4096)


def configuration(width: int) -> dict[str, int]:
    block = max(power_of_two(width), 128)
    return {"BLOCK": block, "num_warps": min(max(block // 256, 1), 16)}


def forward(
    outputs: tuple[Tensor, Tensor, Tensor],
    x: Tensor,
    branch: Tensor,
    acc: Tensor,
    weight: Tensor,
    bias: Tensor,
    decay: float,
    eps: float,
) -> None:
    width = x.shape[-1]
    inputs = [tensor.contiguous() for tensor in (x, branch, acc, weight, bias)]
    with launching_on(x.device):
        forward_kernel[(x.numel() // width,)](
            *inputs, *outputs, width, decay, 1 - decay, eps, **configuration(width)
        )


def backward(
    gradients: tuple[Tensor, Tensor, Tensor, Tensor],
    grad_total: Tensor | None,
    grad_average: Tensor | None,
    grad_normed: Tensor,
    total: Tensor,
    weight: Tensor,
    decay: float,
    eps: float,
) -> None:
    width = total.shape[-1]
    rows = total.numel() // width
    programs = min(rows, _MAX_PARTIAL_SUMS)
    partial_sums = total.new_empty(programs, 2, width, dtype=torch.float32)
    inputs = [
        tensor if tensor is None else tensor.contiguous()
        for tensor in (grad_total, grad_average, grad_normed, total, weight)
    ]
    with launching_on(total.device):
        backward_kernel[(programs,)](
            *inputs, *gradients[:3], partial_sums, rows, width, decay, 1 - decay, eps, **configuration(width)
        )
    torch.sum(partial_sums, dim=0, out=gradients[3])


@triton.jit
def _standardise(row: tl.tensor, inside: tl.tensor, width: int, eps: float) -> tuple[tl.tensor, tl.tensor]:
    # Triton's `/` and `sqrt` are approximate; these kernels have time to spare for the exact ones.
    count = tl.cast(width, tl.float32)
    centred = tl.where(inside, row - tl.div_rn(tl.sum(row), count), 0.0)
    deviation = tl.sqrt_rn(tl.div_rn(tl.sum(centred * centred), count) + eps)
    if deviation == float("inf"):  # the squares have overflowed
        shrunk = centred * _SHRINK
        deviation = tl.sqrt_rn(tl.div_rn(tl.sum(shrunk * shrunk), count)) * (1 / _SHRINK)
    return tl.div_rn(centred, deviation), deviation


@triton.jit
def _load(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _load_or_zeros(values_ptr: tl.tensor, offsets: tl.tensor, inside: tl.tensor) -> tl.tensor:
    values = tl.zeros(offsets.shape, tl.float32)
    if values_ptr is not None:
        values = _load(values_ptr + offsets, inside)
    return values


@triton.jit
def forward_kernel(
    x_ptr: tl.tensor,
    branch_ptr: tl.tensor,
    acc_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    total_ptr: tl.tensor,
    average_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    width: int,
    decay: float,
    branch_share: float,
    eps: float,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    offsets = tl.program_id(0).to(tl.int64) * width + columns
    branch = _load(branch_ptr + offsets, inside)
    acc = _load(acc_ptr + offsets, inside)
    # Normalise the sum as it is stored, since that is what the backward reads.
    total = (_load(x_ptr + offsets, inside) + branch).to(total_ptr.dtype.element_ty)
    tl.store(total_ptr + offsets, total, mask=inside)
    tl.store(average_ptr + offsets, decay * acc + branch_share * branch, mask=inside)
    standard, _ = _standardise(total.to(tl.float32), inside, width, eps)
    normed = standard * _load(weight_ptr + columns, inside) + _load(bias_ptr + columns, inside)
    tl.store(normed_ptr + offsets, normed, mask=inside)


@triton.jit(do_not_specialize=["rows"])
def backward_kernel(
    grad_total_ptr: tl.tensor,
    grad_average_ptr: tl.tensor,
    grad_normed_ptr: tl.tensor,
    total_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    grad_branch_ptr: tl.tensor,
    grad_acc_ptr: tl.tensor,
    partial_sums_ptr: tl.tensor,
    rows: int,
    width: int,
    decay: float,
    branch_share: float,
    eps: float,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    weight = _load(weight_ptr + columns, inside)
    grad_weight = tl.zeros([BLOCK], tl.float32)
    grad_bias = tl.zeros([BLOCK], tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        offsets = tl.cast(row, tl.int64) * width + columns
        total = _load(total_ptr + offsets, inside)
        grad_normed = _load(grad_normed_ptr + offsets, inside)
        grad_x = _load_or_zeros(grad_total_ptr, offsets, inside)
        if BLOCK <= _WIDEST_WITH_SPARE_REGISTERS:  # Loading it early hides the wait behind the sums.
            grad_average = _load_or_zeros(grad_average_ptr, offsets, inside)

        standard, deviation = _standardise(total, inside, width, eps)
        grad_weight += grad_normed * standard
        grad_bias += grad_normed
        grad_standard = grad_normed * weight
        removed = (tl.sum(grad_standard) + standard * tl.sum(grad_standard * standard)) / width
        grad_x += tl.div_rn(grad_standard - removed, deviation)
        if BLOCK > _WIDEST_WITH_SPARE_REGISTERS:
            grad_average = _load_or_zeros(grad_average_ptr, offsets, inside)

        tl.store(grad_x_ptr + offsets, grad_x, mask=inside)
        tl.store(grad_branch_ptr + offsets, grad_x + branch_share * grad_average, mask=inside)
        tl.store(grad_acc_ptr + offsets, decay * grad_average, mask=inside)
    partial_sums = partial_sums_ptr + tl.program_id(0) * 2 * width + columns
    tl.store(partial_sums, grad_weight, mask=inside)
    tl.store(partial_sums + width, grad_bias, mask=inside)
