"""The MMD under autograd, autocast, the compiler and CUDA graphs."""

import contextlib

import pytest
import torch

from audoformer_kernels import CMKMMDLoss, MKMMDLoss
from audoformer_kernels.mmd import reference
from tests.kernels.mmd.cases import assert_identical, assert_matches_oracle, make_case

KINDS = ("plain", "unbiased", "bandwidths", "hard", "soft")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["plain", "soft"])
def test_autocast_changes_nothing(placement, kind, dtype):
    case = make_case(kind).to(placement.device)

    def under_autocast(x, y, **options):
        with torch.autocast(placement.device, dtype):
            return case.loss(x, y, **options)

    assert_identical(placement.run(case, function=under_autocast), placement.run(case))


def test_a_loss_scale_applies_before_fp16_gradients_round(placement):
    case = make_case("plain", dtype=torch.float16).to(placement.device)
    case.x, case.y = case.x * 4096, case.y * 4096
    scaled = placement.run(case, function=lambda x, y, **options: 2**14 * case.loss(x, y, **options))
    case.x, case.y = case.x.float(), case.y.float()
    expected = 2**14 * placement.run(case)[1]
    torch.testing.assert_close(
        scaled[1].float(), expected, rtol=1e-3, atol=1e-4 * expected.abs().max().item()
    )


def test_one_side_may_be_constant_and_backward_may_run_twice(placement):
    case = make_case("hard").to(placement.device)
    expected = case.run(backend=placement.backend)[1]
    x = case.x.clone().requires_grad_()
    loss = 4 * case.loss(x, case.y, backend=placement.backend)
    loss.backward(retain_graph=True)
    loss.backward()
    assert torch.equal(x.grad, 8 * expected)


def test_a_second_derivative_of_the_fused_op_raises():
    case = make_case("plain")
    x = case.x.requires_grad_()
    (gradient,) = torch.autograd.grad(case.loss(x, case.y, backend="cpu"), x, create_graph=True)
    with pytest.raises(RuntimeError, match=r"no second derivative.*reference"):
        (gradient.square().sum() + x.sum()).backward()


@pytest.mark.parametrize("kind", ["bandwidths", "hard"])
def test_compiles_as_one_graph(placement, kind):
    torch.compiler.reset()
    case = make_case(kind).to(placement.device)
    compiled = torch.compile(case.loss, fullgraph=True, backend="aot_eager")
    assert_matches_oracle(case, placement.run(case, function=compiled))


def test_the_reference_in_chunks_compiles_as_one_graph(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(reference, "PAIRS_PER_CHUNK", 1200)
    case = make_case("hard-bandwidths")
    compiled = torch.compile(case.loss, fullgraph=True, backend="eager")
    assert_matches_oracle(case, case.run(compiled, backend="reference"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_auto_under_inductor_with_changing_sizes(device):
    torch.compiler.reset()
    module = CMKMMDLoss()
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    for n in (20, 33):
        case = make_case("hard", n).to(device)
        x_labels, y_labels = case.labels
        result = case.run(
            lambda x, y, x_labels=x_labels, y_labels=y_labels: compiled(x, x_labels, y, y_labels)
        )
        assert_identical(result, case.run())


@pytest.mark.parametrize("need_grad", [False, True])
def test_the_op_is_registered_correctly(need_grad):
    case = make_case("hard")
    rows = (case.x.T.contiguous().T.requires_grad_(need_grad), case.y.requires_grad_(need_grad))
    arguments = (*rows, *case.labels, None, None, False, need_grad, "cpu")
    # The other checks differentiate every output, which is the second derivative that the op refuses.
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(torch.ops.audoformer.mmd.default, arguments, test_utils=checks)


def test_modules_pass_on_their_settings():
    case = make_case("bandwidths")
    module = MKMMDLoss(bandwidths=torch.tensor(case.options["bandwidths"]), weights=case.options["weights"])
    assert_identical(case.run(module), case.run())
    assert not module.state_dict()
    assert module.to("meta").bandwidths.is_meta

    case = make_case("unbiased")
    assert_identical(case.run(MKMMDLoss(unbiased=True, backend="reference")), case.run(backend="reference"))

    case = make_case("hard-bandwidths")
    loss = CMKMMDLoss(**case.options)(case.x, case.labels[0], case.y, case.labels[1])
    assert loss == case.run()[0]


@contextlib.contextmanager
def host_syncs_raise():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("kind", KINDS)
def test_no_host_sync(kind, backend):
    case = make_case(kind).to("cuda")
    expected = case.run(backend=backend)
    with host_syncs_raise():
        result = case.run(backend=backend)
    assert_identical(result, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_cuda_graph_replays_on_new_rows_and_labels(kind):
    case, later = make_case(kind).to("cuda"), make_case(kind, seed=1).to("cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        case.run()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        result = case.run()
    for old, new in zip((case.x, case.y, *case.labels), (later.x, later.y, *later.labels), strict=True):
        old.copy_(new)
    graph.replay()
    assert_identical(result, later.run())
