"""Rows whose squares overflow or vanish in fp32 give what float64 gives."""

import pytest
import torch
from torch.nn.functional import layer_norm, normalize

from audoformer_kernels import add_ema_norm, cmk_mmd, knn_search, knn_vote, mk_mmd
from audoformer_kernels.drop_in import (
    GaussianKernel,
    LMMD_loss,
    MMDLoss,
    MultipleKernelMaximumMeanDiscrepancy,
)
from tests.kernels.mmd.oracle import Oracle
from tests.kernels.placements import placements

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in Triton's interpreter
scales = pytest.mark.parametrize("scale", [1e-30, 1e-20, 1e-11, 1e10, 3e18, 1e20, 1e30])
on_mmd_backends = pytest.mark.parametrize(
    ("backend", "device"), [*placements("reference", "triton"), ("cpu", "cpu")]
)


def require(backend):
    if backend in ("triton", "faiss"):
        pytest.importorskip(backend)


def rows(scale, *counts):
    generator = torch.Generator().manual_seed(0)
    return [scale * (torch.randn(count, 16, generator=generator) + at / 2) for at, count in enumerate(counts)]


def assert_close(actual, expected):
    bound = 1e-5 * float(expected.detach().abs().max())
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=bound)


def with_gradient(function, x, *others, **options):
    value = function(x := x.clone().requires_grad_(), *others, **options)
    return value, torch.autograd.grad(value, x)[0]


@scales
@on_mmd_backends
def test_mmd(backend, device, scale):
    require(backend)
    x, y = rows(scale, 9, 7)
    labels = torch.arange(9) % 3 - 1, torch.arange(7) % 2
    cases = [(mk_mmd, Oracle().mk_mmd, (x, y)), (cmk_mmd, Oracle().cmk_mmd, (x, labels[0], y, labels[1]))]
    for ours, formula, given in cases:
        actual = with_gradient(ours, *(part.to(device) for part in given), backend=backend)
        expected = with_gradient(formula, *(part.double() if part.ndim == 2 else part for part in given))
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)


@pytest.mark.parametrize(("scale", "bandwidth"), [(1e20, 1.0), (1e18, 3e37), (1e-18, 3e-35)])
@on_mmd_backends
def test_mmd_with_a_given_bandwidth(backend, device, scale, bandwidth):
    require(backend)
    x, y = rows(scale, 9, 7)
    actual = with_gradient(mk_mmd, x.to(device), y.to(device), bandwidths=[bandwidth], backend=backend)
    expected = with_gradient(Oracle().mk_mmd, x.double(), y.double(), bandwidths=[bandwidth])
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)


def tllibs(linear):
    kernels = [GaussianKernel(alpha=0.5), GaussianKernel(4, track_running_stats=False)]
    return MultipleKernelMaximumMeanDiscrepancy(kernels, linear)


@scales
@pytest.mark.parametrize(
    "loss",
    [
        MMDLoss(kernel_num=3),
        lambda x, y: LMMD_loss(2, kernel_mul=3)(x, y, torch.arange(8) % 2, torch.eye(2).repeat(4, 1))[0],
        tllibs(linear=False),
        tllibs(linear=True),
        lambda x, y: GaussianKernel()(x).sum(),
    ],
)
def test_drop_ins(loss, scale):
    x, y = rows(scale, 8, 8)
    actual = with_gradient(loss, x, y)
    for pair in zip(actual, with_gradient(loss, x.double(), y.double()), strict=True):
        assert_close(*pair)


@scales
@pytest.mark.parametrize("queries", [5, 40])
@pytest.mark.parametrize(
    ("backend", "device"),
    [("reference", "cpu"), ("torch", "cpu"), ("cpu", "cpu"), ("faiss", "cpu"), placements("triton")[0]],
)
def test_knn(backend, device, queries, scale):
    require(backend)
    x, bank = rows(scale, queries, 30)
    bank[::2] /= scale

    def formula(x):
        return (normalize(x, eps=0) @ normalize(bank.double(), eps=0).T).topk(3)

    def ours(x):
        return [part.cpu() for part in knn_search(x.to(device), bank.to(device), 3, backend=backend)]

    similarities, index = ours(x)
    assert_close(similarities, formula(x.double()).values)
    assert torch.equal(index, formula(x.double()).indices)
    given = (part.to(device) for part in (x, bank, torch.arange(30)))
    assert torch.equal(knn_vote(*given, 30, k=1, backend=backend).cpu(), index[:, 0])
    gradient = with_gradient(lambda x: ours(x)[0].sum(), x)[1]
    assert_close(gradient, with_gradient(lambda x: formula(x).values.sum(), x.double())[1])


@scales
@pytest.mark.parametrize(("backend", "device"), [("reference", "cpu"), *placements("cpu", "triton")])
def test_add_ema_norm(backend, device, scale):
    require(backend)
    x, branch, upstream = rows(scale, 4, 4, 4)
    upstream /= scale

    def ours(x):
        normed = add_ema_norm(x, branch.to(device), x, None, None, 0.9, 1e-6, backend=backend)[2]
        return (normed * upstream.to(device)).sum()

    expected = with_gradient(lambda x: (layer_norm(x + branch, [16], eps=1e-6) * upstream).sum(), x.double())
    for pair in zip(with_gradient(ours, x.to(device)), expected, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize(("backend", "device"), placements("reference", "cpu", "triton"))
def test_add_ema_norm_takes_a_layer_norm_without_a_bias(backend, device):
    require(backend)
    x, branch, (weight,) = rows(1, 4, 4, 1)
    given = (part.to(device) for part in (x, branch, x, weight))
    normed = add_ema_norm(*given, None, 0.9, 1e-6, backend=backend)[2]
    assert_close(normed, layer_norm((x + branch).double(), [16], weight.double(), eps=1e-6))
