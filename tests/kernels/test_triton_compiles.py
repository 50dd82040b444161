"""Every Triton configuration, compiled for an RTX 3090 (sm_86) and an H100 (sm_90). Needs no card."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from audoformer_kernels.mmd import triton_tiles

RTX_3090_SHARED_BYTES = 99 * 1024
H100_SHARED_BYTES = 227 * 1024
MOST_SPILLED_BYTES = 64  # Sixteen of a thread's registers.


@pytest.fixture(scope="module")
def kernels():
    command = [sys.executable, "-m", "tests.kernels.triton_configurations", "86", "90"]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_every_kernel_and_tile_is_compiled(kernels):
    names = {"column_sums", "centre", "pairs", "finish", "forward", "backward", "crop"}
    assert {kernel["kernel"] for kernel in kernels} == {f"{name}_kernel" for name in names}
    tiles = {tile[:3] for tile in vars(triton_tiles).values() if isinstance(tile, triton_tiles.Tile)}
    assert tiles == {
        tuple(kernel["constants"][name] for name in ("OWN", "PARTNERS", "COLUMNS"))
        for kernel in kernels
        if kernel["kernel"] == "pairs_kernel"
    }


def test_shared_memory_fits_the_card(kernels):
    limits = {86: RTX_3090_SHARED_BYTES, 90: H100_SHARED_BYTES}
    assert [kernel for kernel in kernels if kernel["shared_bytes"] > limits[kernel["capability"]]] == []


def test_the_pairs_run_on_the_cards_fastest_tensor_core_instruction(kernels):
    for kernel in kernels:
        if kernel["kernel"] == "pairs_kernel":
            assert kernel["tensor_cores"] == [{86: "mma", 90: "wgmma"}[kernel["capability"]]], kernel


def test_registers_hardly_spill(kernels):
    assert [kernel for kernel in kernels if kernel["spilled_bytes"] > MOST_SPILLED_BYTES] == []


def test_no_kernel_uses_atomics(kernels):
    assert [kernel for kernel in kernels if kernel["atomics"]] == []
