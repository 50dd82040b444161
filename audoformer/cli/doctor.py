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

USED, AVAILABLE, UNAVAILABLE = "default", "available", "unavailable"


class Finding(NamedTuple):
    part: str
    backend: str
    status: str
    why: str = ""


def diagnose(device_name: str) -> list[Finding]:
    """Runs a small case on each back end but the compiler."""
    device = hardware.choose_device(device_name)
    return [*_machine(device), *_ops(device), *_loaders(device), _compiler(device)]


def _machine(device: torch.device) -> Iterator[Finding]:
    precision = hardware.choose_precision("auto", device)
    if sys.platform == "win32":
        yield Finding("system", "windows", USED, "untested")
    if device.type == "cuda":
        yield Finding("device", str(device), USED, torch.cuda.get_device_name(device))
        capability = "{}.{}".format(*torch.cuda.get_device_capability(device))
        yield Finding("precision", precision, USED, f"compute capability {capability}")
        return
    if device.type == "mps":
        yield Finding("device", "mps", USED, "untested")
        yield Finding("precision", precision, USED)
        return
    yield Finding("device", "cpu", USED, f"{torch.get_num_threads()} threads")
    if problem := card_problem():
        yield Finding("device", "cuda", UNAVAILABLE, problem)
    elif not torch.cuda.is_available():
        why = "no GPU or driver was found" if torch.version.cuda else "this PyTorch was built without CUDA"
        yield Finding("device", "cuda", UNAVAILABLE, why)
    if torch.backends.mps.is_available():
        yield Finding("device", "mps", AVAILABLE, "with --device mps; untested")
    yield Finding(
        "precision", precision, USED, "" if precision == "bf16" else "bf16 is slower without avx512_bf16"
    )


def _ops(device: torch.device) -> Iterator[Finding]:
    rows, labels = torch.eye(8, device=device), torch.arange(8, device=device)
    ops: list[tuple[str, Callable[[torch.device], str], tuple[str, ...], Callable[..., object] | None]] = [
        ("mmd", mmd.resolve_backend, ("triton", "cpu", "reference"), partial(mk_mmd, rows, -rows)),
        (
            "knn",
            knn.resolve_backend,
            ("faiss", "triton", "cpu", "torch"),
            partial(knn_vote, rows, rows, labels, 8),
        ),
        ("attention capture", ema_norm.resolve_backend, ("triton", "reference"), None),
        (
            "crop and normalise",
            augment.resolve_backend,
            ("triton", "cpu", "reference"),
            partial(augment.resolve_backend, device),
        ),
    ]
    for part, resolve, backends, attempt in ops:
        reporter = Reporter(quiet=True)
        with reporter.relaying_warnings():
            chosen = resolve(device)
        for position, backend in enumerate(backends):
            if backend == chosen:
                yield Finding(part, backend, USED)
            elif backend == "triton" and device.type != "cuda":
                yield Finding(part, backend, UNAVAILABLE, "needs a CUDA device")
            else:
                problem = _failure(partial(attempt, backend=backend)) if attempt else None
                if position < backends.index(chosen):
                    problem = problem or " ".join(reporter.warnings)
                yield Finding(part, backend, UNAVAILABLE if problem else AVAILABLE, problem or "")


def _loaders(device: torch.device) -> Iterator[Finding]:
    budget = hardware.cache_budget(Settings(), device) / 2**30
    yield Finding(
        "loader", "memory", USED, f"for training, where the images fit the cache of {budget:.1f} GiB"
    )
    problem: str | None = "not installed; it comes with the `gpu` extra"
    if dali_installed():
        problem = dali_problem([Preprocessing(56, (0.0,) * 3, (1.0,) * 3)], device)
    streams = "dali" if device.type == "cuda" and not problem else "torch"
    for name, why in (("dali", problem), ("torch", None)):
        status = UNAVAILABLE if why else USED if name == streams else AVAILABLE
        yield Finding("loader", name, status, why or ("to decode" if name == streams else ""))


def _compiler(device: torch.device) -> Finding:
    """Compiling even one op takes half a minute, so this tries the tools that the compiler would call."""
    if device.type == "cuda":
        problem = None if ema_norm.resolve_backend(device) == "triton" else "needs a working Triton"
    else:
        problem = _failure(_try_cpp_compiler)
    if problem:
        return Finding("compile", "inductor", UNAVAILABLE, problem)
    if hardware.should_compile(Settings(), device, flops=math.inf):
        return Finding("compile", "inductor", USED, "on long runs, with CUDA graphs; Triton works")
    return Finding("compile", "inductor", AVAILABLE, "with --compile; its tools are there")


def _try_cpp_compiler() -> None:
    name = os.environ.get("CXX", {"win32": "cl", "darwin": "clang++"}.get(sys.platform, "g++"))
    if shutil.which(name) is None:
        raise OSError(f"needs a C++ compiler, and there is no {name}")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise OSError("needs Python's headers (Python.h)")
    if sys.platform != "win32":
        command = [name, "-std=c++20", "-fsyntax-only", "-x", "c++", "-"]
        if subprocess.run(command, input=b"#include <cstddef>", capture_output=True).returncode:
            raise OSError(f"{name} cannot compile C++20")


def _failure(attempt: Callable[[], object]) -> str | None:
    try:
        attempt()
    except Exception as error:
        return first_line(error)
    return None
