"""`add_ema_norm`, forward plus backward, on one block's tokens of ViT-B at 224 pixels under autocast."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from audoformer_kernels.ema_norm import add_ema_norm

SHAPE = (64, 197, 768)

# These time `auto`, which must not quietly fall back to a slower back end.
pytestmark = pytest.mark.filterwarnings("error:.*not using the triton back end")


def plain(x, branch, acc, weight, bias):
    total = x + branch
    normed = F.layer_norm(total, weight.shape, weight, bias, 1e-6).to(branch.dtype)
    return total, acc.lerp(branch.float(), 0.01), normed


def ours(*tensors, backend="auto"):
    return add_ema_norm(*tensors, 0.99, 1e-6, backend=backend)


def compiled(function):
    return torch.compile(function, fullgraph=True, dynamic=False)


@pytest.fixture
def against(compare, device):
    def check_and_compare(function, peer, baseline, case=""):
        torch.manual_seed(0)
        dtype, name = (torch.float16, "fp16") if device.type == "cuda" else (torch.bfloat16, "bf16")
        x, acc, grad_total, grad_average = (torch.randn(SHAPE, device=device) for _ in range(4))
        branch, grad_normed = (torch.randn(SHAPE, device=device, dtype=dtype) for _ in range(2))
        weight, bias = (torch.randn(SHAPE[-1], device=device) for _ in range(2))
        inputs = [tensor.requires_grad_() for tensor in (x, branch, acc, weight, bias)]

        def step(form):
            with torch.autocast(device.type, dtype):
                outputs = form(*inputs)
            return *outputs, *torch.autograd.grad(outputs, inputs, (grad_total, grad_average, grad_normed))

        for actual, expected in zip(step(function), step(peer), strict=True):
            bound = 2 * torch.finfo(dtype).eps * expected.abs().max().item()
            torch.testing.assert_close(actual, expected, rtol=0, atol=bound)
        row = {"case": f"`add_ema_norm`{case}, 64 x 197 x 768, {name} autocast", "baseline": baseline}
        compare(
            partial(step, function),
            partial(step, peer),
            device=device,
            table="ops",
            goal=1,
            **row,
        )

    return check_and_compare


def test_against_eager_pytorch(against):
    against(ours, plain, "the eager reference")


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda")])
def test_against_the_compiled_reference(against):
    against(ours, compiled(plain), "`torch.compile` of the reference")


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda")])
def test_triton_inside_a_compiled_block(against, device):
    """There `auto` takes the reference, which the compiler can fuse with its neighbours."""
    projection, mlp = (torch.nn.Linear(SHAPE[-1], SHAPE[-1], device=device) for _ in range(2))

    def block(op, x, branch, *others):
        total, average, normed = op(x, projection(branch), *others)
        return total, average, mlp(normed)

    forms = (compiled(partial(block, op)) for op in (partial(ours, backend="triton"), plain))
    against(*forms, "`torch.compile` of the reference", " by Triton in a compiled block")
