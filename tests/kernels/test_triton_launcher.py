"""Every Triton kernel, compiled for four generations of cards and launched on a driver that does nothing."""

import re
from pathlib import Path

import pytest

import audoformer_kernels
from audoformer_kernels.mmd import triton_tiles
from tests.kernels import triton_calls
from tests.kernels.null_driver import SHARED_KIB, run_with_null_driver
from tests.kernels.triton_calls import BF16, CALLS, FP16, FP32, HEAVIEST_CALLS

MAIN_CARDS = (86, 90)
# To save time, the other cards get only the heaviest calls. `auto` does not search by Triton on sm_75.
CALLS_BY_CAPABILITY = {
    86: list(CALLS),
    90: list(CALLS),
    75: [name for name in HEAVIEST_CALLS if not name.startswith("knn")],
    120: list(HEAVIEST_CALLS),
}
FASTEST_TENSOR_CORES = {75: [], 86: ["mma"], 90: ["wgmma"], 120: ["mma"]}
MOST_SPILLED_BYTES = 64  # Sixteen of a thread's registers.

# For each kernel, the pointers that may be None.
OPTIONAL_POINTERS = {
    "survey_kernel": "x_labels y_labels coefficients counted order starts ends classes",
    "centre_kernel": "order counted sums",
    "pairs_kernel": "coefficients starts ends bandwidths weights pulls pull_sums",
    "finish_kernel": "order counted classes pulls pull_sums grad_x grad_y",
    "search_kernel": "exclude labels",
    "merge_kernel": "similarities",
    "forward_kernel": "",
    "backward_kernel": "grad_total grad_average",
    "crop_kernel": "",
}


@pytest.fixture(scope="module")
def launches():
    launches, errors = run_with_null_driver(triton_calls.launch_all, CALLS_BY_CAPABILITY)
    assert not errors, "\n".join(f"{call}:\n{error}" for call, error in errors.items())
    return launches


def values_given(launches, capability, kernel, parameter):
    return {
        launch.arguments[parameter]
        for launch in launches
        if launch.capability == capability and launch.kernel == kernel
    }


def test_a_kernel_that_a_card_cannot_launch_fails_here():
    with pytest.raises(TypeError, match="must be real number, not NoneType"):
        run_with_null_driver(triton_calls.launch_none_as_a_float)


def test_every_call_reaches_the_driver(launches):
    expected = {(capability, name) for capability, names in CALLS_BY_CAPABILITY.items() for name in names}
    assert {(launch.capability, launch.call) for launch in launches} == expected
    assert [launch for launch in launches if not launch.reached_driver] == []


def test_every_kernel_and_tile_is_launched(launches):
    sources = "".join(path.read_text() for path in Path(audoformer_kernels.__file__).parent.rglob("*.py"))
    kernels = set(re.findall(r"@triton\.jit.*\ndef (\w+_kernel)\(", sources))
    assert kernels == OPTIONAL_POINTERS.keys()
    expected = {(capability, kernel) for capability in CALLS_BY_CAPABILITY for kernel in kernels}
    expected -= {(75, "search_kernel"), (75, "merge_kernel")}
    assert {(launch.capability, launch.kernel) for launch in launches} == expected

    tiles = {tile[:3] for tile in vars(triton_tiles).values() if isinstance(tile, triton_tiles.Tile)}
    assert tiles == {
        tuple(launch.arguments[name] for name in ("OWN", "PARTNERS", "COLUMNS"))
        for launch in launches
        if launch.kernel == "pairs_kernel"
    }


@pytest.mark.parametrize("capability", MAIN_CARDS)
def test_each_optional_pointer_is_launched_as_none_and_as_a_tensor(launches, capability):
    for kernel, names in OPTIONAL_POINTERS.items():
        for name in names.split():
            values = values_given(launches, capability, kernel, f"{name}_ptr")
            assert None in values and len(values) > 1, (kernel, name, values)


@pytest.mark.parametrize("capability", MAIN_CARDS)
def test_each_dtype_and_each_switch_is_launched(launches, capability):
    for kernel, parameter, values in [
        ("survey_kernel", "x_ptr", {FP32, FP16, BF16}),
        ("centre_kernel", "x_ptr", {FP32, FP16, BF16}),
        ("search_kernel", "bank_ptr", {FP32, FP16, BF16}),
        ("forward_kernel", "x_ptr", {FP32, FP16, BF16}),
        ("forward_kernel", "normed_ptr", {FP32, FP16, BF16}),
        ("backward_kernel", "total_ptr", {FP32, FP16, BF16}),
        ("backward_kernel", "grad_normed_ptr", {FP32, FP16, BF16}),
        ("crop_kernel", "batch_ptr", {FP32, FP16, BF16}),
        ("centre_kernel", "PRECISE", {True, False}),
        ("pairs_kernel", "PRECISE", {True, False}),
        ("search_kernel", "PRECISE", {True, False}),
        ("finish_kernel", "UNBIASED", {True, False}),
    ]:
        assert values_given(launches, capability, kernel, parameter) == values, (kernel, parameter)


def test_shared_memory_fits_the_card(launches):
    assert [launch for launch in launches if launch.shared_bytes > 1024 * SHARED_KIB[launch.capability]] == []


def test_the_products_run_on_the_fastest_tensor_core_instruction(launches):
    for launch in launches:
        if launch.kernel in ("pairs_kernel", "search_kernel"):
            assert launch.tensor_cores == FASTEST_TENSOR_CORES[launch.capability], launch


def test_registers_hardly_spill(launches):
    assert [launch for launch in launches if launch.spilled_bytes > MOST_SPILLED_BYTES] == []


def test_no_kernel_uses_atomics(launches):
    assert [launch for launch in launches if launch.atomics] == []
