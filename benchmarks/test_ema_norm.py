"""`add_ema_norm`, forward plus backward, on one block's tokens of ViT-B at 224 pixels under autocast."""

import pytest
import torch

from audoformer_kernels.ema_norm import add_ema_norm

SHAPE = (64, 197, 768)


def reference(*tensors):
    return add_ema_norm(*tensors, 0.99, 1e-6, backend="reference")


def fused(*tensors):
    return add_ema_norm(*tensors, 0.99, 1e-6, backend="triton")


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_against_the_reference(compare, compiled):
    device = torch.device("cuda")
    torch.manual_seed(0)
    x, acc, grad_total, grad_average = (torch.randn(SHAPE, device=device) for _ in range(4))
    branch, grad_normed = (torch.randn(SHAPE, device=device, dtype=torch.float16) for _ in range(2))
    weight, bias = (torch.randn(SHAPE[-1], device=device) for _ in range(2))
    inputs = [tensor.requires_grad_() for tensor in (x, branch, acc, weight, bias)]

    def step(function):
        with torch.autocast("cuda", torch.float16):
            outputs = function(*inputs)
        return *outputs, *torch.autograd.grad(outputs, inputs, (grad_total, grad_average, grad_normed))

    baseline = torch.compile(reference, fullgraph=True, dynamic=False) if compiled else reference
    for actual, expected in zip(step(fused), step(baseline), strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3 * expected.abs().max().item())
    compare(
        lambda: step(fused),
        lambda: step(baseline),
        device=device,
        table="ops",
        case="`add_ema_norm`, 64 x 197 x 768, fp16 autocast",
        baseline="`torch.compile` of the reference" if compiled else "the eager reference",
    )
