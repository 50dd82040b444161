"""Runs Triton's real argument binder, compiler and C launcher on a CUDA driver that does nothing.

It shows that a kernel compiles for a card and that its arguments reach the driver. Nothing is computed.
"""

import ctypes
import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia

# The most shared memory that one program may have, by compute capability.
SHARED_KIB = {
    75: 64,  # T4, RTX 20 series
    86: 99,  # RTX 30 series
    90: 227,  # H100
    120: 99,  # RTX 50 series
}


def run_with_null_driver(function, *arguments):
    """Calls `function` in a new process, whose `libcuda.so.1` is ours and whose Triton does not interpret."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        _build_library(Path(folder))
        os.environ.pop("TRITON_INTERPRET", None)
        os.environ["TRITON_LIBCUDA_PATH"] = folder
        search_path = [folder, os.environ.get("LD_LIBRARY_PATH")]
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, search_path))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(function, *arguments).result()


def pretend_card(capability):
    """Makes Triton compile and launch for a card of this capability. Needs `run_with_null_driver`."""
    _driver_variable("shared_bytes_limit").value = 1024 * SHARED_KIB[capability]
    driver = nvidia.CudaDriver()
    driver.get_current_target = lambda: GPUTarget("cuda", capability, 32)
    driver.get_current_device = lambda: capability  # Triton keeps compiled kernels by device.
    driver.get_current_stream = lambda device: 0
    triton.runtime.driver.set_active(driver)


def launch_count():
    """How many launches have reached the driver."""
    return _driver_variable("launches").value


def _driver_variable(name):
    return ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), name)


def _build_library(folder):
    """Every driver function that Triton names returns 0, unless null_driver.c defines it."""
    backend = Path(nvidia.__file__).parent
    sources = (backend / "driver.c").read_text() + (backend / "driver.py").read_text()
    names = set(re.findall(r"\bcu[A-Z]\w+", sources))
    names |= {f"{name}_v2" for name in names}  # cuda.h renames some of them
    defaults = folder / "defaults.c"
    defaults.write_text("".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in names))
    command = [
        os.environ.get("CC", "cc"),
        "-shared",
        "-fPIC",
        f"-I{backend / 'include'}",
        Path(__file__).with_suffix(".c"),
        defaults,
        "-o",
        folder / "libcuda.so.1",
    ]
    subprocess.run(command, check=True)
