"""Loads and calls the C++ kernels of `csrc/`."""

import ctypes
import functools
import importlib.util
import struct

import torch
from torch import Tensor

from audoformer_kernels.selection import constant_when_compiling

_LIBRARY_MODULE = "audoformer_kernels._cpu_kernels"

# In the order of `InstructionSet` in csrc/mmd.h, slowest first.
INSTRUCTION_SETS = ("portable", "avx2", "avx512")
_AVX512_BF16 = 3  # the next of them, which is only for rows of bf16 values

_OUT_OF_MEMORY = 1
_UNSUPPORTED_INSTRUCTION_SET = 2

# The layout of each kernel's argument struct, whose last two fields are the threads and the instruction set.
# `struct` fills one more quickly than a `ctypes.Structure` does.
_CALLS = {
    # The groups are the rows, the labels, the pair weights, the kernels and the results.
    "audoformer_mmd": struct.Struct("PPqqq PPi PqPPPPi PPq PPP ii"),
    "audoformer_knn": struct.Struct("PPPPPP qqqqq ii"),
    "audoformer_crop": struct.Struct("PPPPP qq 4q 3f 3f ii"),
    "audoformer_ema_norm": struct.Struct("PPPPP PPP qqdd ii ii"),
    "audoformer_ema_norm_backward": struct.Struct("PPPPP PPP Pq qqdd ii ii"),
}


@functools.cache
def load_library() -> ctypes.CDLL:
    spec = importlib.util.find_spec(_LIBRARY_MODULE)
    if spec is None or spec.origin is None:
        raise RuntimeError("the C++ kernel was not built: install GCC or Clang, then reinstall audoformer")
    try:
        library = ctypes.CDLL(spec.origin)
    except OSError as error:
        raise RuntimeError(f"the C++ kernel did not load ({error}): reinstall audoformer") from error
    # An editable install keeps its old build through an update of the source.
    size = sum(layout.size for layout in _CALLS.values())
    if not hasattr(library, "audoformer_call_size") or library.audoformer_call_size() != size:
        raise RuntimeError("the C++ kernel was built from older source: reinstall audoformer")
    return library


@constant_when_compiling
def runs_on(device: torch.device) -> bool:
    return device.type == "cpu" and not problem()


@functools.cache
def problem() -> str | None:
    """Why the library cannot be used, or None if it can."""
    try:
        load_library()
    except RuntimeError as error:
        return str(error)
    return None


@functools.cache
def supported_instruction_sets() -> tuple[str, ...]:
    supports = load_library().audoformer_supports
    return tuple(name for index, name in enumerate(INSTRUCTION_SETS) if supports(index))


def instruction_set() -> str:
    """The widest code path that this processor runs."""
    return supported_instruction_sets()[-1]


def multiplies_in_bf16() -> bool:
    """Whether this processor has a faster code path for bf16 rows."""
    return instruction_set() == "avx512" and bool(load_library().audoformer_supports(_AVX512_BF16))


def call(kernel: str, *fields: float, bf16_rows: bool = False) -> None:
    """Runs a kernel on the `fields` of its struct. `bf16_rows` promises that the rows hold bf16 values."""
    code_path = INSTRUCTION_SETS.index(instruction_set())
    if bf16_rows and multiplies_in_bf16():
        code_path = _AVX512_BF16
    packed = _CALLS[kernel].pack(*fields, torch.get_num_threads(), code_path)
    status = getattr(load_library(), kernel)(packed)
    if status == _OUT_OF_MEMORY:
        raise MemoryError(f"no memory for {kernel}")
    if status == _UNSUPPORTED_INSTRUCTION_SET:
        raise RuntimeError(f"this processor does not support {instruction_set()}")


@constant_when_compiling
def require(device: torch.device) -> None:
    if device.type != "cpu":
        raise ValueError(f"the cpu back end needs tensors on the cpu, got {device}")
    load_library()


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
