"""The drop-in modules against the formulas of the losses that they replace, and the manual's examples."""

import math
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from audoformer_kernels import (
    GaussianKernel,
    LMMD_loss,
    LMMDLoss,
    MMDLoss,
    MultipleKernelMaximumMeanDiscrepancy,
    mk_mmd,
)
from tests.kernels.mmd.oracle import by_differences

PAGE = Path(__file__).parents[2] / "docs" / "kernels.md"
draws = torch.Generator().manual_seed(0)
SOURCE, TARGET = torch.randn(12, 20, generator=draws), torch.randn(12, 20, generator=draws) + 0.5
LABELS, PROBS = torch.arange(12) % 4, (2 * torch.randn(12, 5, generator=draws)).softmax(1)
FAMILIES = [{}, {"kernel_mul": 3.0, "kernel_num": 4}, {"kernel_num": 1}]


def assert_same(ours, formula, source=SOURCE, target=TARGET):
    """In shape, value and both gradients. The formula is worked in float64."""
    results = []
    for function, dtype in ((ours, torch.float32), (formula, torch.float64)):
        sides = [side.to(dtype, copy=True).requires_grad_() for side in (source, target)]
        loss = function(*sides)
        results.append([loss, *torch.autograd.grad(loss.sum(), sides)])
    for actual, expected in zip(*results, strict=True):
        torch.testing.assert_close(actual, expected.float(), rtol=0, atol=2e-5 * expected.abs().max().item())


def distances(*sides):
    return by_differences(torch.cat(sides), torch.cat(sides))


def summed_gaussians(x, y, kernel_mul=2.0, kernel_num=5, fix_sigma=None):
    d = distances(x, y)
    narrowest = (fix_sigma or d.detach().sum() / (len(d) ** 2 - len(d))) / kernel_mul ** (kernel_num // 2)
    return sum(torch.exp(-d / (narrowest * kernel_mul**step)) for step in range(kernel_num))


def biased(x, y, **family):
    k, n = summed_gaussians(x, y, **family), len(x)
    return k[:n, :n].mean() + k[n:, n:].mean() - 2 * k[:n, n:].mean()


def local(x, y, probs=PROBS, **family):
    k, terms = summed_gaussians(x, y, **family), []
    for label in set(LABELS.tolist()) & set(probs.argmax(1).tolist()):
        members, weights = (label == LABELS).double(), probs[:, label].double()
        signed = torch.cat([members / members.sum(), -weights / weights.sum()])
        terms.append(signed @ k @ signed)
    return torch.stack(terms).mean(0, keepdim=True)


@pytest.mark.parametrize("family", FAMILIES, ids=str)
def test_deepdas_mmd(family):
    assert_same(MMDLoss(**family, max_iter=5), lambda x, y: biased(x, y, **family), target=TARGET[:7])


def test_deepdas_linear_kernel_and_fixed_bandwidth():
    assert_same(MMDLoss("linear"), lambda x, y: (x.mean(0) - y.mean(0)).square().sum())
    with pytest.warns(UserWarning, match="no effect"):
        loss = MMDLoss(fix_sigma=9.0)
    assert_same(loss, biased)
    loss.fix_sigma = 9.0
    assert_same(loss, lambda x, y: biased(x, y, fix_sigma=9.0))


@pytest.mark.parametrize("family", [*FAMILIES, {"fix_sigma": 30.0}], ids=str)
def test_dsans_lmmd(family):
    loss = LMMD_loss(class_num=5, **family)
    assert_same(lambda x, y: loss.get_loss(x, y, LABELS, PROBS), lambda x, y: local(x, y, **family))


def test_lmmd_with_unsure_rows_masked_and_with_no_shared_class():
    masked, loss = PROBS * (PROBS.argmax(1) != 0)[:, None], LMMD_loss(5)
    assert not masked.any(1).all()
    assert_same(lambda x, y: loss(x, y, LABELS, masked), lambda x, y: local(x, y, masked))
    assert loss(SOURCE, TARGET, LABELS, torch.eye(5)[[4] * 12]).tolist() == [0]


def test_deepdas_lmmd_ramps_up():
    loss, whole = LMMDLoss(5, gamma=3.0, max_iter=2), local(SOURCE.double(), TARGET.double()).item()
    actual = [loss(SOURCE, TARGET, source_label=LABELS, target_logits=PROBS).item() for _ in range(4)]
    assert actual == pytest.approx(
        [whole * (2 / (1 + math.exp(-3 * p)) - 1) for p in (0, 0.5, 1, 1)], rel=1e-5
    )


class Polynomial(nn.Module):
    def forward(self, rows):
        return (rows @ rows.T / 20 + 1) ** 2


@pytest.mark.parametrize("n", [2, 3, 12])
@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("others", [[], [Polynomial()]], ids=["gaussians", "any kernel"])
def test_tllibs_mmd(n, linear, others):
    def formula(x, y):
        d = distances(x, y)
        k = sum(torch.exp(-d / (2 * square)) for square in (0.5 * d.detach().mean(), d.detach().mean(), 16))
        k = k + sum(kernel(torch.cat([x, y])) for kernel in others)
        if linear:
            steps = [(i, (i + 1) % n) for i in range(n)]
            across = {pair for i, j in steps for pair in ((i, n + j), (j, n + i))}
            total = sum(k[i, j] + k[n + i, n + j] for i, j in steps) - sum(k[pair] for pair in across)
            return total / n + 2 / (n - 1)
        within = sum(k[i, j] + k[n + i, n + j] for i in range(n) for j in range(n) if i != j)
        return within / (n * (n - 1)) - 2 * k[:n, n:].mean() + 2 / (n - 1)

    kernels = [
        GaussianKernel(alpha=0.5),
        GaussianKernel(sigma=9),
        GaussianKernel(4, track_running_stats=False),
    ]
    assert_same(
        MultipleKernelMaximumMeanDiscrepancy(kernels + others, linear), formula, SOURCE[:n], TARGET[:n]
    )
    torch.testing.assert_close(kernels[0].sigma_square, distances(SOURCE[:n], TARGET[:n]).mean() / 2)


def test_tllibs_own_kernels_are_fused_too():
    attributes = {"__module__": "tllib.modules.kernels", "track_running_stats": True, "alpha": 2.0}
    theirs = type("GaussianKernel", (nn.Module,), attributes)()  # which has no `forward` to fall back on
    losses = [
        MultipleKernelMaximumMeanDiscrepancy([kernel]) for kernel in (theirs, GaussianKernel(alpha=2.0))
    ]
    assert losses[0](SOURCE, TARGET) == losses[1](SOURCE, TARGET)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MMDLoss("poly")(SOURCE, TARGET), "'poly'"),
        (lambda: MMDLoss(kernel_num=3)(SOURCE, TARGET[:, :4]), "20 and 4"),
        (lambda: LMMD_loss()(SOURCE, TARGET, LABELS, PROBS), r"\(rows, 31\), got \(12, 5\)"),
        (lambda: LMMD_loss(5)(SOURCE, TARGET, LABELS, PROBS.log()), "not logits"),
        (lambda: GaussianKernel(track_running_stats=False), "needs a sigma"),
        (lambda: MultipleKernelMaximumMeanDiscrepancy([GaussianKernel()])(SOURCE, TARGET[:5]), r"\(5, 20\)"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.gpu
def test_on_a_card():
    def losses(device):
        x, y, labels, probs = (part.to(device) for part in (SOURCE, TARGET, LABELS, PROBS))
        kernels = [GaussianKernel(), GaussianKernel(4, track_running_stats=False)]
        modules = [
            MMDLoss(kernel_num=3),
            *(MultipleKernelMaximumMeanDiscrepancy(kernels, on) for on in (0, 1)),
        ]
        values = [*(module(x, y) for module in modules), LMMD_loss(5)(x, y, labels, probs), kernels[1](x)]
        return [value.cpu() for value in values]

    torch.testing.assert_close(losses("cuda"), losses("cpu"))


def test_the_manuals_examples_run_and_its_floor_is_right():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        names = {}
        for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL):
            exec(block, names)
        samples = torch.randn(50, 2, 64, 256)
    biased, unbiased = (sum(mk_mmd(*pair, unbiased=on) for pair in samples) / 50 for on in (False, True))
    assert biased == pytest.approx(0.019, abs=5e-4) and abs(unbiased) < 3e-4


@pytest.mark.parametrize("linear", [False, True])
def test_tllibs_forms_are_finite_on_identical_rows(linear):
    rows = torch.ones(5, 4)
    assert torch.equal(GaussianKernel()(rows), torch.ones(5, 5))
    assert MultipleKernelMaximumMeanDiscrepancy([GaussianKernel()], linear)(rows, rows) == pytest.approx(
        2 / 4
    )
