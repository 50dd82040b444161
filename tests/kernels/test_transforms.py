"""Under forward-mode autograd, vmap or a second derivative, an op gives the right value or an error."""

import pytest
import torch
from torch.autograd import forward_ad

from audoformer_kernels import add_ema_norm, cmk_mmd, knn_search, mk_mmd
from audoformer_kernels.augment import crop_flip_normalise
from audoformer_kernels.mmd import reference
from tests.kernels.placements import TRITON_DEVICE

draws = torch.Generator().manual_seed(0)
X, Y, TANGENT = (torch.randn(rows, 8, generator=draws) for rows in (6, 9, 6))
LABELS, LOGITS = torch.arange(6) % 3, torch.randn(9, 3, generator=draws)
OPS = {
    "mk_mmd": lambda x, **how: mk_mmd(x, Y.to(x), bandwidths=[4, 16], **how),
    "cmk_mmd": lambda x, **how: cmk_mmd(x, LABELS, Y.to(x), LOGITS.softmax(1), bandwidths=[4, 16], **how),
    "add_ema_norm": lambda x, **how: (
        add_ema_norm(x, x * x, x, Y[0].to(x), Y[1].to(x), 0.5, 1e-5, **how)[2].sin().sum()
    ),
    "knn_search": lambda x, **how: knn_search(x, Y.to(x), 2, **how)[0].sin().sum(),
}


def dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, TANGENT.to(x)))).tangent


def jvp(function, x):
    return torch.func.jvp(function, (x,), (TANGENT.to(x),))[1]


def backward_through_vmap(function, x):
    stacked = torch.stack([x, 2 * x]).requires_grad_()
    return (torch.autograd.grad(torch.vmap(function)(stacked)[0], stacked)[0][0] * TANGENT.to(x)).sum()


FIRST_DERIVATIVES = {
    "jvp": jvp,
    "dual": dual,
    "jvp of vmap": lambda function, x: jvp(lambda x: torch.vmap(function)(x[None])[0], x),
    "grad": lambda function, x: (torch.func.grad(function)(x) * TANGENT.to(x)).sum(),
    "backward through vmap": backward_through_vmap,
}


def by_differences(function, step=1e-4):
    before, at, after = (function(X.double() + sign * step * TANGENT) for sign in (-1, 0, 1))
    return ((after - before) / (2 * step)).item(), ((after - 2 * at + before) / step**2).item()


def second_derivative(function, x):
    x = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(function(x), x, create_graph=True)
    return (torch.autograd.grad(gradient, x, TANGENT.to(x))[0] * TANGENT.to(x)).sum().item()


@pytest.mark.parametrize("how", FIRST_DERIVATIVES)
@pytest.mark.parametrize("op", OPS)
def test_auto_gives_the_first_derivative(op, how):
    assert FIRST_DERIVATIVES[how](OPS[op], X).item() == pytest.approx(by_differences(OPS[op])[0], rel=1e-3)


def test_the_reference_in_chunks_too(monkeypatch):
    monkeypatch.setattr(reference, "PAIRS_PER_CHUNK", 50)
    first, second = by_differences(OPS["mk_mmd"])
    assert jvp(OPS["mk_mmd"], X).item() == pytest.approx(first, rel=1e-3)
    by_reference = second_derivative(lambda x: OPS["mk_mmd"](x, backend="reference"), X)
    assert by_reference == pytest.approx(second, rel=1e-3)


def test_compiled_forward_mode():
    torch.compiler.reset()
    compiled = torch.compile(lambda x: jvp(OPS["mk_mmd"], x), backend="aot_eager")
    assert compiled(X).item() == pytest.approx(by_differences(OPS["mk_mmd"])[0], rel=1e-3)


@pytest.mark.parametrize("op", OPS)
def test_second_derivatives(op):
    expected = by_differences(OPS[op])[1]
    assert jvp(lambda x: jvp(OPS[op], x), X).item() == pytest.approx(expected, rel=2e-3)
    if "mmd" not in op:  # which refuses: see test_torch_integration.py
        assert second_derivative(OPS[op], X) == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("how", ["jvp", "dual", "jvp of vmap"])
def test_the_cpp_kernel_by_name_refuses_tangents(how):
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        FIRST_DERIVATIVES[how](lambda x: mk_mmd(x, Y, backend="cpu"), X)


def test_the_cpp_kernel_by_name_is_right_under_vmap():
    actual = backward_through_vmap(lambda x: OPS["mk_mmd"](x, backend="cpu"), X)
    assert actual.item() == pytest.approx(by_differences(OPS["mk_mmd"])[0], rel=1e-3)


@pytest.mark.parametrize("device", [TRITON_DEVICE])
@pytest.mark.parametrize("op", ["mk_mmd", "add_ema_norm"])
def test_triton_by_name_refuses_tangents(op, device):
    pytest.importorskip("triton")
    with pytest.raises(RuntimeError, match="no forward-mode"):
        jvp(lambda x: OPS[op](x, backend="triton"), X.to(device))


@pytest.mark.parametrize("device", [TRITON_DEVICE])
def test_the_triton_mmd_refuses_a_second_derivative(device):
    pytest.importorskip("triton")
    with pytest.raises(RuntimeError, match="no second derivative"):
        second_derivative(lambda x: OPS["mk_mmd"](x, backend="triton"), X.to(device))


def test_vmap_of_the_crops():
    images = torch.randint(256, (2, 1, 6, 6, 3), generator=draws).byte()
    where = torch.tensor([0]), torch.tensor([[1, 2]]), torch.tensor([True])

    def crop(images):
        return crop_flip_normalise(images, *where, 4, (0.5,) * 3, (0.5,) * 3)

    assert torch.equal(torch.vmap(crop)(images), torch.stack(list(map(crop, images))))


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_logits_as_class_weights_are_named(backend):
    def loss(weights):
        return cmk_mmd(X, LABELS, Y, weights, backend=backend)

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for call in (loss, compiled, lambda weights: torch.vmap(loss)(weights[None])[0]):
        torch.testing.assert_close(call(LOGITS.softmax(1)), loss(LOGITS.softmax(1)))
        with pytest.raises(
            (ValueError, RuntimeError), match="class weights in y_labels must not be negative"
        ):
            call(LOGITS)
