"""The C++ kernel: each instruction set, any number of threads, and the sanitisers."""

import ctypes
import os
import shutil
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from audoformer_kernels import cpp
from tests.kernels.mmd.cases import KINDS, assert_identical, assert_matches_oracle, make_case

HERE = Path(__file__).parent
CSRC = HERE.parents[2] / "csrc"


def compile_kernel(output, *arguments):
    """Builds with std::thread, and with AVX-512's tile shapes in instructions that run anywhere."""
    compiler = os.environ.get("CXX", "c++")
    if shutil.which(compiler) is None:
        pytest.skip("needs a C++ compiler")
    flags = [
        "-std=c++17",
        "-pthread",
        "-fopenmp-simd",
        "-Wall",
        "-Wextra",
        "-Wno-psabi",
        "-DAUDOFORMER_EMULATE_AVX512",
    ]
    subprocess.run([compiler, *flags, f"-I{CSRC}", *CSRC.glob("*.cpp"), *arguments, "-o", output], check=True)
    return output


@pytest.fixture(scope="module")
def emulating_library(tmp_path_factory):
    return ctypes.CDLL(compile_kernel(tmp_path_factory.mktemp("cpp") / "mmd.so", "-O1", "-shared", "-fPIC"))


@pytest.fixture(params=[*cpp.INSTRUCTION_SETS, "avx512-emulated"])
def instruction_set(request, monkeypatch):
    name, _, emulated = request.param.partition("-")
    if emulated:
        library = request.getfixturevalue("emulating_library")
        monkeypatch.setattr(cpp, "load_library", lambda: library)
    elif name not in cpp.supported_instruction_sets():
        pytest.skip(f"this processor lacks {name}")
    monkeypatch.setattr(cpp, "instruction_set", lambda: name)


@pytest.mark.parametrize("kind", KINDS)
def test_several_ragged_blocks(instruction_set, kind):
    case = make_case(kind, 101, 118, 83)
    assert_matches_oracle(case, case.run(backend="cpu"))


@pytest.mark.parametrize(
    ("kind", "n", "m"), [("plain", 64, 64), ("soft", 41, 60), ("hard", 64, 300), ("plain", 3, 9)]
)
def test_few_pairs_on_one_thread_and_in_halves(instruction_set, set_threads, kind, n, m):
    case = make_case(kind, n, m, 8000 if n == 3 else 131)
    set_threads(1)
    alone = case.run(backend="cpu")
    assert_matches_oracle(case, alone)
    set_threads(3)
    assert_identical(case.run(backend="cpu"), alone)
    for side in (0, 1):
        rows = [part.clone().requires_grad_(at == side) for at, part in enumerate((case.x, case.y))]
        assert_identical(torch.autograd.grad(case.loss(*rows, backend="cpu"), rows[side]), [alone[1 + side]])


def assert_bf16_rows_are_nearly_as_accurate_as_in_fp32(case):
    loss, *gradients = case.run(backend="cpu")
    exact_loss, *exact_gradients = replace(case, x=case.x.double(), y=case.y.double()).run()
    torch.testing.assert_close(loss, exact_loss.float())
    error = torch.cat(gradients) - torch.cat(exact_gradients)
    assert error.norm() < torch.finfo(torch.bfloat16).eps * torch.cat(exact_gradients).norm()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("n", "m", "width"), [(101, 118, 83), (31, 30, 531), (2, 3, 1)])
def test_bf16_rows(kind, n, m, width):
    assert_bf16_rows_are_nearly_as_accurate_as_in_fp32(make_case(kind, n, m, width, dtype=torch.bfloat16))


@pytest.mark.parametrize(("scale", "origin"), [(1.0, 100.0), (2.0**-70, 0.0), (2.0**70, 0.0)])
def test_bf16_rows_that_must_be_centred_or_rescaled(scale, origin):
    case = make_case("plain", dtype=torch.bfloat16, origin=origin)
    assert_bf16_rows_are_nearly_as_accurate_as_in_fp32(replace(case, x=case.x * scale, y=case.y * scale))


@pytest.mark.parametrize(("n", "m", "width"), [(64, 64, 131), (1500, 1103, 17)])
def test_bf16_rows_on_any_number_of_threads(set_threads, n, m, width):
    case = make_case("plain", n, m, width, dtype=torch.bfloat16)
    set_threads(1)
    alone = case.run(backend="cpu")
    set_threads(3)
    assert_identical(case.run(backend="cpu"), alone)
    assert_bf16_rows_are_nearly_as_accurate_as_in_fp32(case)


def test_labels_of_any_size_and_type():
    case = make_case("hard")
    expected = case.run(backend="cpu")
    for relabel in (
        lambda labels: labels.to(torch.int8),
        lambda labels: labels * (2**60 + 1),
        lambda labels: labels.where(labels < 4, 2**63 - 1).repeat_interleave(2)[::2],
    ):
        assert_identical(replace(case, labels=tuple(map(relabel, case.labels))).run(backend="cpu"), expected)


def test_a_build_of_older_source_is_refused(monkeypatch):
    monkeypatch.setitem(cpp._CALLS, "audoformer_knn", struct.Struct("PP"))
    with pytest.raises(RuntimeError, match="older source"):
        cpp.load_library.__wrapped__()


def test_a_width_of_several_chunks(instruction_set):
    case = make_case("plain", 31, 30, 531)
    assert_matches_oracle(case, case.run(backend="cpu"))


@pytest.mark.parametrize("kind", ["plain", "hard"])
def test_the_largest_blocks_on_any_number_of_threads(instruction_set, set_threads, kind):
    case = make_case(kind, 1500, 1103, 17)
    results = []
    for threads in (1, 2, 5):
        set_threads(threads)
        results.append(case.run(backend="cpu"))
    assert_identical(results[1], results[0])
    assert_identical(results[2], results[0])


@pytest.mark.parametrize("kind", ["plain", "hard"])
def test_the_largest_blocks_are_right(kind):
    case = make_case(kind, 1500, 1103, 17)
    result = case.run(backend="cpu")
    case.x, case.y = case.x.double(), case.y.double()
    for actual, exact in zip(result, case.run(), strict=True):
        torch.testing.assert_close(actual.double(), exact, rtol=0, atol=2e-6 * exact.abs().max().item())


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="counts threads through /proc")
@pytest.mark.parametrize("threads", [1, 3])
def test_it_runs_on_as_many_threads_as_torch_is_told(monkeypatch, threads):
    case = make_case("plain", 200, 200, 32)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)

    def threads_started():
        before = set(Path("/proc/self/task").iterdir())
        case.loss(case.x, case.y, backend="cpu")
        return len(set(Path("/proc/self/task").iterdir()) - before)

    # OpenMP gives a new thread a pool of its own, and keeps it after the call.
    with ThreadPoolExecutor(1) as caller:
        assert caller.submit(threads_started).result() == threads - 1


def test_calls_from_several_python_threads_do_not_interfere():
    cases = [make_case("hard", 150, 150, 32, seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(3) as pool:
        for case, result in zip(cases, pool.map(lambda case: case.run(backend="cpu"), cases), strict=True):
            assert_identical(result, case.run(backend="cpu"))


def test_the_widest_instruction_set_is_chosen():
    capability = torch.backends.cpu.get_cpu_capability().lower()
    assert cpp.instruction_set() == (capability if capability.startswith("avx") else "portable")


def test_under_the_address_and_undefined_behaviour_sanitisers(tmp_path):
    flags = ("-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
    subprocess.run([compile_kernel(tmp_path / "driver", HERE / "sanitiser_driver.cpp", *flags)], check=True)
