"""Which back ends will run on this machine, and why the others will not."""

import math
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from audoformer.data.loaders.decoder import dali_installed, dali_problem
from audoformer.data.preprocessing import Preprocessing
from audoformer.errors import first_line
from audoformer.reporting import Reporter
from audoformer.runtime import hardware
from audoformer.runtime.cards import card_problem
from audoformer.settings import Settings
from audoformer_kernels import augment, ema_norm, knn, knn_vote, mk_mmd, mmd

DEFAULT = "default"
AVAILABLE = "available"
UNAVAILABLE = "unavailable"


class BackendStatus(NamedTuple):
    """One row of `doctor`'s table."""

    part: str
    """What the back end is for, such as "knn" or "loader"."""
    backend: str
    status: str
    why: str = ""


class _Op(NamedTuple):
    """An op of `audoformer_kernels`."""

    name: str
    default_backend: Callable[[torch.device], str]
    backends: tuple[str, ...]
    """In the order of preference."""
    try_backend: Callable[..., object] | None
    """Takes a `backend` keyword, and raises if that one does not work."""


def diagnose(device_name: str) -> list[BackendStatus]:
    """The status of every back end on this device."""
    device = hardware.choose_device(device_name)
    rows = list(_machine(device))
    for op in _ops(device):
        rows += _backends_of(op, device)
    return [*rows, *_loaders(device), _compiler(device)]


def _machine(device: torch.device) -> Iterator[BackendStatus]:
    """The device and the precision. On a CPU, also whether there is an accelerator."""
    precision = hardware.choose_precision("auto", device)
    if sys.platform == "win32":
        yield BackendStatus("system", "windows", DEFAULT, "untested")
    if device.type == "cuda":
        yield BackendStatus("device", str(device), DEFAULT, torch.cuda.get_device_name(device))
        major, minor = torch.cuda.get_device_capability(device)
        yield BackendStatus("precision", precision, DEFAULT, f"compute capability {major}.{minor}")
        return
    if device.type == "mps":
        yield BackendStatus("device", "mps", DEFAULT, "untested")
        yield BackendStatus("precision", precision, DEFAULT)
        return

    yield BackendStatus("device", "cpu", DEFAULT, f"{torch.get_num_threads()} threads")
    problem = card_problem()
    if problem:
        yield BackendStatus("device", "cuda", UNAVAILABLE, problem)
    elif not torch.cuda.is_available():
        why = "no GPU or driver was found" if torch.version.cuda else "this PyTorch was built without CUDA"
        yield BackendStatus("device", "cuda", UNAVAILABLE, why)
    if torch.backends.mps.is_available():
        yield BackendStatus("device", "mps", AVAILABLE, "with --device mps; untested")
    why = "" if precision == "bf16" else "bf16 is slower without avx512_bf16"
    yield BackendStatus("precision", precision, DEFAULT, why)


def _ops(device: torch.device) -> list[_Op]:
    features = torch.eye(8, device=device)
    labels = torch.arange(8, device=device)
    try_mmd = partial(mk_mmd, features, -features)
    try_knn = partial(knn_vote, features, features, labels, 8)
    try_crop = partial(augment.resolve_backend, device)
    return [
        _Op("mmd", mmd.resolve_backend, ("triton", "cpu", "reference"), try_mmd),
        _Op("knn", knn.resolve_backend, ("faiss", "triton", "cpu", "torch"), try_knn),
        _Op("attention capture", ema_norm.resolve_backend, ("triton", "cpu", "reference"), None),
        _Op("crop and normalise", augment.resolve_backend, ("triton", "cpu", "reference"), try_crop),
    ]


def _backends_of(op: _Op, device: torch.device) -> Iterator[BackendStatus]:
    reporter = Reporter(quiet=True)
    with reporter.relaying_warnings():
        default = op.default_backend(device)
    passed_over = op.backends[: op.backends.index(default)]

    for backend in op.backends:
        if backend == default:
            yield BackendStatus(op.name, backend, DEFAULT)
            continue
        problem = None
        if backend == "triton" and device.type != "cuda":
            problem = "needs a CUDA device"
        elif op.try_backend:
            problem = _failure(partial(op.try_backend, backend=backend))
        if not problem and backend in passed_over:
            problem = " ".join(reporter.warnings)  # a back end that fails is passed over with a warning
        yield BackendStatus(op.name, backend, UNAVAILABLE if problem else AVAILABLE, problem or "")


def _loaders(device: torch.device) -> Iterator[BackendStatus]:
    gibibytes = hardware.cache_budget(Settings(), device) / 2**30
    why = f"for training, where the images fit the cache of {gibibytes:.1f} GiB"
    yield BackendStatus("loader", "memory", DEFAULT, why)

    problem: str | None = "not installed; it comes with the `gpu` extra"
    if dali_installed():
        problem = dali_problem([Preprocessing(56, mean=(0.0,) * 3, std=(1.0,) * 3)], device)
    if device.type == "cuda" and not problem:
        yield BackendStatus("loader", "dali", DEFAULT, "to decode")
        yield BackendStatus("loader", "torch", AVAILABLE)
    else:
        yield BackendStatus("loader", "dali", UNAVAILABLE if problem else AVAILABLE, problem or "")
        yield BackendStatus("loader", "torch", DEFAULT, "to decode")


def _compiler(device: torch.device) -> BackendStatus:
    """The status of torch.compile. Compiling takes half a minute, so only the tools it calls are tried."""
    if device.type == "cuda":
        problem = None if ema_norm.resolve_backend(device) == "triton" else "needs a working Triton"
    else:
        problem = _failure(_try_cpp_compiler)
    if problem:
        return BackendStatus("compile", "inductor", UNAVAILABLE, problem)
    if hardware.should_compile(Settings(), device, flops=math.inf):
        return BackendStatus("compile", "inductor", DEFAULT, "on long runs, with CUDA graphs; Triton works")
    return BackendStatus("compile", "inductor", AVAILABLE, "with --compile; its tools are there")


def _try_cpp_compiler() -> None:
    usual_compiler = {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++")
    name = os.environ.get("CXX", usual_compiler)
    if shutil.which(name) is None:
        raise OSError(f"needs a C++ compiler, and there is no {name}")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise OSError("needs Python's headers (Python.h)")
    if sys.platform != "win32":
        command = [name, "-std=c++20", "-fsyntax-only", "-x", "c++", "-"]
        if subprocess.run(command, input=b"#include <cstddef>", capture_output=True).returncode:
            raise OSError(f"{name} cannot compile C++20")


def _failure(attempt: Callable[[], object]) -> str | None:
    """The first line of what `attempt` raises, or None if it succeeds."""
    try:
        attempt()
    except Exception as error:
        return first_line(error)
    return None
