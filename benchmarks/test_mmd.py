"""The MMD, forward plus backward, on rows of width 256."""

import time
from functools import partial

import pytest
import torch

from audoformer_kernels import cmk_mmd, mk_mmd
from audoformer_kernels.mmd import resolve_backend
from benchmarks import mmd_baselines as baselines
from benchmarks.harness.arithmetic import beside_the_product_rate
from benchmarks.harness.memory import can_measure_memory, peak_mib
from benchmarks.harness.timing import finished

WIDTH = 256
CLASSES = 65


@pytest.fixture(autouse=True)
def fused_backend(device):
    assert resolve_backend(device) != "reference", "the fused kernel does not run here"


def random_rows(n, m, device):
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(n, WIDTH, generator=generator), torch.randn(m, WIDTH, generator=generator) + 0.25
    return x.to(device).requires_grad_(), y.to(device).requires_grad_()


def with_random_labels(function, x, y):
    generator = torch.Generator().manual_seed(1)
    x_labels, y_labels = (torch.randint(CLASSES, (len(z),), generator=generator).to(z.device) for z in (x, y))
    return lambda x, y: function(x, x_labels, y, y_labels)


def step(function, x, y):
    def loss_and_gradients():
        loss = function(x, y)
        return loss.detach(), *torch.autograd.grad(loss, (x, y) if y.requires_grad else x)

    return loss_and_gradients


def assert_same(ours, theirs):
    for actual, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3 * expected.abs().max().item())


def compiled(form):
    torch.compiler.reset()
    return torch.compile(form, fullgraph=True, dynamic=False)


@pytest.fixture
def against_the_fastest(compare, device):
    def check_and_compare(case, ours, peers, goal):
        for theirs in peers.values():
            assert_same(ours(), theirs())
        baseline = "the fastest PyTorch form"
        compare(ours, peers, device=device, table="mmd", case=case, baseline=baseline, goal=goal)

    return check_and_compare


@pytest.mark.parametrize(("rows", "goal"), [(64, 3), (640, 3), (4096, 3)])
def test_mk_mmd(against_the_fastest, device, rows, goal):
    x, y = random_rows(rows, rows, device)
    forms = {"compiled matmul": compiled(baselines.matmul_form)}
    if rows <= 640 or device.type == "cuda":  # beyond that, eager takes a CPU five times as long as compiled
        forms["eager matmul"] = baselines.matmul_form
    if rows <= 64:
        forms["broadcast"] = baselines.broadcast_form
    peers = {name: step(form, x, y) for name, form in forms.items()}
    against_the_fastest(f"`mk_mmd`, {rows:,} + {rows:,} rows", step(mk_mmd, x, y), peers, goal)


@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "bf16"), (torch.float16, "fp16")])
def test_mk_mmd_on_half_precision_rows(compare, device, dtype, name):
    """One peer converts the rows to fp32. The other multiplies in their dtype, and is far less accurate."""
    x, y = (side.detach().to(dtype).requires_grad_() for side in random_rows(640, 640, device))
    form = compiled(baselines.matmul_form)

    def scaled_step(function):
        """Scales the loss, as mixed-precision training does, or the gradients would underflow in fp16."""
        return step(lambda x, y: 1024 * function(x, y), x, y)

    ours = scaled_step(mk_mmd)
    peers = {
        "compiled in fp32": scaled_step(lambda x, y: form(x.float(), y.float())),
        "compiled under autocast": scaled_step(torch.autocast(device.type, dtype)(form)),
    }
    for actual, expected in zip(ours(), peers["compiled in fp32"](), strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-2 * expected.abs().max().item())
    case = f"`mk_mmd`, 640 + 640 {name} rows"
    compare(ours, peers, device=device, table="mmd", case=case, baseline="the fastest PyTorch form", goal=3)


def test_a_training_step(against_the_fastest, device):
    """As with `--beta`: a batch whose easy rows are ignored, against bank rows that need no gradient."""
    x, y = random_rows(64, 512, device)
    generator = torch.Generator().manual_seed(1)
    x_labels, y_labels = (torch.randint(31, (len(z),), generator=generator).to(device) for z in (x, y))
    x_labels[::2] = -1
    forms = {
        "compiled masks": compiled(baselines.masked_form),
        "compiled padding": partial(baselines.padded_form, pairs=compiled(baselines.padded_pairs)),
        "eager masks": baselines.masked_form,
        "eager padding": baselines.padded_form,
    }

    def with_labels(form):
        return step(lambda x, y: form(x, x_labels, y, y_labels), x, y.detach())

    peers = {name: with_labels(form) for name, form in forms.items()}
    against_the_fastest("`cmk_mmd` as in training, 64 + 512 rows, 31 classes", with_labels(cmk_mmd), peers, 3)


@pytest.mark.parametrize(("n", "m", "goal"), [(2048, 512, 3), (20480, 5120, 3)], ids=["usual", "ten-times"])
def test_cmk_mmd(against_the_fastest, device, n, m, goal):
    x, y = random_rows(n, m, device)
    forms = {
        "compiled padding": partial(baselines.padded_form, pairs=compiled(baselines.padded_pairs)),
        "a loop over classes": baselines.class_loop,
    }
    peers = {name: step(with_random_labels(form, x, y), x, y) for name, form in forms.items()}
    ours = step(with_random_labels(cmk_mmd, x, y), x, y)
    against_the_fastest(f"`cmk_mmd`, {n:,} + {m:,} rows, {CLASSES} classes", ours, peers, goal)


def test_against_keops(compare, device):
    pykeops = pytest.importorskip("pykeops", reason="install the `bench` extra")
    if device.type != "cuda" or not pykeops.config.gpu_available:
        pytest.skip("KeOps is a fair peer only on a GPU, with a CUDA toolkit")
    rows = 4096
    x, y = random_rows(rows, rows, device)
    ours, theirs = step(mk_mmd, x, y), step(baselines.keops_form, x, y)
    assert_same(ours(), theirs())
    case = f"`mk_mmd`, {rows:,} + {rows:,} rows"
    compare(ours, theirs, device=device, table="mmd", case=case, baseline=f"KeOps {pykeops.__version__}")


def test_beside_the_product_rate(record, device):
    rows = 4096
    x, y = random_rows(rows, rows, device)
    ours = step(mk_mmd, x, y)
    assert_same(ours(), step(lambda x, y: mk_mmd(x, y, backend="reference"), x, y)())
    # Each unordered pair needs one dot product, and a multiple of each row added to the other's gradient.
    operations = (2 * rows) ** 2 // 2 * 3 * 2 * WIDTH
    row = beside_the_product_rate(ours, operations, device, torch.float32)
    goal = 0.6 if device.type == "cpu" else None
    record(device=device, table="rate", case=f"`mk_mmd`, {rows:,} + {rows:,} rows", goal=goal, **row)


@pytest.mark.parametrize(("rows", "limit"), [(20000, 400), (40960, None)])
def test_time_and_memory_of_whole_banks(record, device, rows, limit):
    if not can_measure_memory(device):
        pytest.skip("measuring the CPU's peak memory needs Linux")
    # No baseline fits in memory, but copies of a small set have that set's MMD at the same bandwidth.
    copies = 40
    small = random_rows(rows // copies, rows // copies, device)
    assert_same(step(mk_mmd, *small)(), step(baselines.matmul_form, *small)())
    x, y = (side.detach().repeat(copies, 1).requires_grad_() for side in small)
    bandwidth = baselines.mean_squared_distance(torch.cat([x, y]))
    loss, *gradients = step(lambda x, y: baselines.matmul_form(x, y, bandwidth), *small)()
    ours, result = step(mk_mmd, x, y), []
    if device.type == "cuda":
        finished(ours, device)()  # Compiles the kernels for this size.

    def timed():
        start = time.perf_counter()
        finished(lambda: result.extend(ours()), device)()
        result.append(time.perf_counter() - start)

    mebibytes = peak_mib(timed, device)
    *values, seconds = result
    assert_same(values, [loss, *(gradient.repeat(copies, 1) / copies for gradient in gradients)])
    where = {"device": device, "table": "mmd-memory", "case": f"`mk_mmd`, {rows:,} + {rows:,} rows"}
    record(**where, ours=mebibytes, unit="MiB", limit=limit)
    record(**where, ours=seconds)


def test_memory_of_cmk_mmd(record, device):
    if not can_measure_memory(device):
        pytest.skip("measuring the CPU's peak memory needs Linux")
    x, y = random_rows(20480, 5120, device)
    forms = [with_random_labels(form, x, y) for form in (cmk_mmd, baselines.class_loop)]
    case = f"`cmk_mmd`, {len(x):,} + {len(y):,} rows, {CLASSES} classes"
    ours, theirs = (step(form, x, y) for form in forms)
    assert_same(ours(), theirs())
    used = {"ours": peak_mib(ours, device), "theirs": peak_mib(theirs, device)}
    record(device=device, table="mmd-memory", case=case, baseline="a loop over classes", unit="MiB", **used)
