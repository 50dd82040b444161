import pytest
import torch
from torch.autograd.functional import hessian, jacobian
from torch.nn.functional import layer_norm
from triton.runtime import interpreter

from audoformer_kernels import cpp
from audoformer_kernels.ema_norm import add_ema_norm, resolve_backend, triton_backend
from tests.kernels.placements import TRITON_DEVICE, placements
from tests.kernels.tolerance import assert_as_accurate_as_pytorch

DECAY, EPS = 0.9, 1e-6
NAMES = ("total", "average", "normed", "grad_x", "grad_branch", "grad_acc", "grad_weight", "grad_bias")

everywhere = pytest.mark.parametrize(("backend", "device"), placements("reference", "cpu", "triton"))
in_any_dtype = pytest.mark.parametrize(("backend", "device"), placements("auto", "reference", "triton"))
on_triton = pytest.mark.parametrize("device", [TRITON_DEVICE])


@pytest.fixture
def bf16_rounds_to_nearest(monkeypatch):
    """Triton's interpreter truncates to bf16, whereas compiled code rounds to nearest."""
    convert = interpreter._convert_float

    def rounded(values, source, target, *rest):
        if source.is_fp32() and target.is_bf16():
            values = torch.tensor(values).bfloat16().float().numpy()
        return convert(values, source, target, *rest)

    monkeypatch.setattr(interpreter, "_convert_float", rounded)


def formula(x, branch, acc, weight, bias):
    total = x + branch
    return total, DECAY * acc + (1 - DECAY) * branch, layer_norm(total, weight.shape, weight, bias, EPS)


def op(backend):
    return lambda *tensors: add_ema_norm(*tensors, DECAY, EPS, backend=backend)


def random_inputs(shape, device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = [shape] * 3 + [shape[-1:]] * 2
    return [torch.randn(size, generator=generator).to(device, dtype) for size in shapes]


def results(function, inputs, used=(0, 1, 2)):
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = function(*inputs)
    generator = torch.Generator().manual_seed(1)
    # Eighths, which every dtype holds exactly.
    upstream = [
        (torch.randint(-16, 17, outputs[i].shape, generator=generator) / 8).to(outputs[i]) for i in used
    ]
    gradients = torch.autograd.grad([outputs[i] for i in used], inputs, upstream, materialize_grads=True)
    return *outputs, *gradients


def assert_accurate(function, inputs, used=(0, 1, 2)):
    actual = results(function, inputs, used)
    pytorch = results(formula, inputs, used)
    exact = results(formula, [tensor.double() for tensor in inputs], used)
    for name, ours, theirs, truth in zip(NAMES, actual, pytorch, exact, strict=True):
        assert_as_accurate_as_pytorch(ours, theirs.to(ours.dtype), truth, name=name)
    return actual


@everywhere
@pytest.mark.parametrize("shape", [(2, 9, 192), (11, 100), (7, 257), (5, 768), (3, 2048), (2, 4100)])
def test_values_and_gradients(backend, device, shape):
    assert_accurate(op(backend), random_inputs(shape, device))


@in_any_dtype
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.usefixtures("bf16_rounds_to_nearest")
def test_under_autocast_only_the_normed_output_is_narrow(backend, device, dtype):
    inputs = random_inputs((2, 7, 96), device)
    inputs[1] = inputs[1].to(dtype)
    actual = assert_accurate(torch.autocast(device, dtype)(op(backend)), inputs)
    assert [tensor.dtype for tensor in actual[:3]] == [torch.float32, torch.float32, dtype]


@in_any_dtype
def test_a_model_wholly_in_half_precision(backend, device):
    actual = assert_accurate(op(backend), random_inputs((9, 96), device, torch.float16))
    assert {tensor.dtype for tensor in actual} == {torch.float16}


@everywhere
@pytest.mark.parametrize("used", [(0,), (1,), (2,), (1, 2)])
def test_outputs_that_the_loss_does_not_use(backend, device, used):
    assert_accurate(op(backend), random_inputs((8, 96), device), used)


@everywhere
def test_strided_rows_far_from_zero(backend, device):
    x, branch, acc, weight, bias = random_inputs((3, 4, 128), device)
    assert_accurate(op(backend), [tensor[..., ::2] for tensor in (x + 1000, branch, acc, weight, bias)])


@everywhere
def test_inputs_stay_unchanged_and_nan_stays_in_its_row(backend, device):
    inputs = random_inputs((3, 40), device)
    inputs[1][1, 7] = torch.nan
    before = [tensor.clone() for tensor in inputs]
    normed = op(backend)(*inputs)[2]
    assert normed.isnan().sum(1).tolist() == [0, 40, 0]
    torch.testing.assert_close(inputs, before, rtol=0, atol=0, equal_nan=True)


@everywhere
def test_no_rows(backend, device):
    *_, grad_weight, grad_bias = results(op(backend), random_inputs((0, 8), device))
    assert grad_weight.tolist() == grad_bias.tolist() == [0] * 8


@pytest.mark.parametrize("name", cpp.INSTRUCTION_SETS)
@pytest.mark.parametrize("branch_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("autocasts", [False, True])
def test_the_cpp_kernel_on_each_instruction_set_and_any_threads(monkeypatch, name, branch_dtype, autocasts):
    if name not in cpp.supported_instruction_sets():
        pytest.skip(f"this processor lacks {name}")
    monkeypatch.setattr(cpp, "instruction_set", lambda: name)
    inputs = random_inputs((3, 67, 203), "cpu")
    inputs[1] = inputs[1].to(branch_dtype)
    function = torch.autocast("cpu", torch.bfloat16, enabled=autocasts)(op("cpu"))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    alone = assert_accurate(function, inputs)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert all(map(torch.equal, alone, results(function, inputs)))


@everywhere
def test_second_derivatives(backend, device):
    def second_derivatives(function, inputs):
        inputs = [tensor.detach().requires_grad_() for tensor in inputs]
        loss = sum(output.sin().sum() for output in function(*inputs))
        gradients = torch.autograd.grad(loss, inputs, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), inputs)

    inputs = random_inputs((5, 24), device)
    exact = second_derivatives(formula, [tensor.double() for tensor in inputs])
    for ours, truth in zip(second_derivatives(op(backend), inputs), exact, strict=True):
        torch.testing.assert_close(ours.double(), truth, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("derivative", [jacobian, hessian])
def test_vectorised_derivatives(derivative):
    x, *others = random_inputs((2, 8), "cpu")

    def of(function):
        return derivative(lambda x: function(x, *others)[2].sin().sum(), x, vectorize=True)

    torch.testing.assert_close(of(op("auto")), of(formula))


@on_triton
def test_programs_that_take_several_rows_repeat_exactly(device, monkeypatch):
    monkeypatch.setattr(triton_backend, "_MAX_PARTIAL_SUMS", 4)
    inputs = random_inputs((14, 96), device)
    assert all(map(torch.equal, assert_accurate(op("triton"), inputs), results(op("triton"), inputs)))


@on_triton
@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_compiles_to_one_graph(device, backend):
    assert_accurate(
        torch.compile(op(backend), fullgraph=True, backend="aot_eager"), random_inputs((6, 96), device)
    )


@on_triton
def test_the_op_is_registered_correctly(device):
    inputs = [tensor.requires_grad_() for tensor in random_inputs((2, 16), device)]
    torch.library.opcheck(torch.ops.audoformer.add_ema_norm, (*inputs, DECAY, EPS, torch.float16, "triton"))


def test_a_back_end_that_cannot_run_raises(monkeypatch):
    cpu = torch.device("cpu")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(ValueError, match="float64"):
        op("triton")(*random_inputs((2, 8), cpu, torch.float64))
    monkeypatch.delenv("TRITON_INTERPRET")
    assert resolve_backend(cpu) == "cpu"
    with pytest.raises(ValueError, match="float16"):
        op("cpu")(*random_inputs((2, 8), cpu, torch.float16))
    with pytest.raises(ValueError, match="needs a CUDA device"):
        resolve_backend(cpu, "triton")
    with pytest.raises(ValueError, match="unknown add_ema_norm back end 'cuda'"):
        resolve_backend(cpu, "cuda")


def test_mismatched_arguments_are_named():
    x, branch, acc, weight, bias = random_inputs((2, 8), "cpu")
    with pytest.raises(ValueError, match=r"acc must be \(2, 8\), got \(1, 8\)"):
        op("auto")(x, branch, acc[:1], weight, bias)
    with pytest.raises(ValueError, match="x is on cpu, but bias is on meta"):
        op("auto")(x, branch, acc, weight, bias.to("meta"))


@pytest.mark.gpu
def test_a_vit_batch_replays_in_a_cuda_graph():
    inputs = random_inputs((16, 197, 768), "cuda")
    assert resolve_backend(inputs[0].device) == "triton"
    assert_accurate(op("auto"), inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = op("auto")(*inputs)
    inputs[0].neg_()
    graph.replay()
    assert all(map(torch.equal, outputs, op("auto")(*inputs)))
