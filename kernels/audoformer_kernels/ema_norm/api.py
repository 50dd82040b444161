"""`add_ema_norm`: its argument checks and its choice of back end."""

import torch
from torch import Tensor

from audoformer_kernels.ema_norm import ops, reference
from audoformer_kernels.transforms import is_transformed
from audoformer_kernels.triton_support import fused_or_reference


def add_ema_norm(
    x: Tensor,
    branch: Tensor,
    acc: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    decay: float,
    eps: float,
    *,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `x + branch`, `decay * acc + (1 - decay) * branch` and `layer_norm(x + branch)`.

    `x`, `branch` and `acc` are [..., D] and none is changed; `weight`, `bias` and `eps` are the LayerNorm's,
    which may have None for either tensor. The first two results have the dtypes of `x` and `acc`. The third
    has that of `x` or, under autocast, the autocast dtype, ready for the next linear layer. `backend` is
    "auto", "reference", "cpu" or "triton".
    """
    weight = x.new_ones(x.shape[-1:]) if weight is None else weight
    bias = torch.zeros_like(weight) if bias is None else bias
    tensors = (x, branch, acc, weight, bias)
    _check_tensors(*tensors)
    normed_dtype = x.dtype
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        normed_dtype = torch.get_autocast_dtype(x.device.type)

    chosen = resolve_backend(x.device, backend)
    if chosen != "reference":
        problem = ops.obstacle(chosen, tensors, normed_dtype)
        if problem is None:
            return ops.fused(tensors, decay, eps, normed_dtype, chosen)
        if backend != "auto":
            raise ValueError(problem)
    return reference.add_ema_norm(*tensors, decay, eps, normed_dtype)


def resolve_backend(device: torch.device, backend: str = "auto") -> str:
    """Names the back end that `add_ema_norm` runs on `device`, or raises if the one asked for cannot run."""
    if backend == "auto" and (torch.compiler.is_compiling() or is_transformed()):
        return "reference"
    return fused_or_reference("add_ema_norm", device, backend, _trial)


def _check_tensors(x: Tensor, branch: Tensor, acc: Tensor, weight: Tensor, bias: Tensor) -> None:
    whole = x.shape
    row = x.shape[-1:]
    for name, tensor, shape in (
        ("branch", branch, whole),
        ("acc", acc, whole),
        ("weight", weight, row),
        ("bias", bias, row),
    ):
        if tensor.shape != shape:
            raise ValueError(
                f"x is {tuple(x.shape)}, so {name} must be {tuple(shape)}, got {tuple(tensor.shape)}"
            )
        if tensor.device != x.device:
            raise ValueError(f"x is on {x.device}, but {name} is on {tensor.device}")


def _trial(backend: str, device: torch.device, generator: torch.Generator) -> list[Tensor]:
    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32).to(device)

    x, branch, acc = (draw(37, 192).requires_grad_() for _ in range(3))
    weight, bias = (draw(192).requires_grad_() for _ in range(2))
    outputs = add_ema_norm(x, branch, acc, weight, bias, 0.75, 1e-6, backend=backend)
    gradients = torch.autograd.grad(outputs, (x, branch, acc, weight, bias), [draw(37, 192) for _ in outputs])
    return [*outputs, *gradients]
