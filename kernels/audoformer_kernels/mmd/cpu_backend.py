"""The `cpu` back end: a ctypes binding of the C++ kernel in `csrc/`."""

import ctypes
import functools
import importlib.util
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from .pair_weights import PairWeights

_LIBRARY_MODULE = "audoformer_kernels._cpu_kernels"

# In the order of `InstructionSet` in csrc/mmd.h, slowest first.
INSTRUCTION_SETS = ("portable", "avx2", "avx512")

_PLAIN = PairWeights()
_OUT_OF_MEMORY = 1
_UNSUPPORTED_INSTRUCTION_SET = 2


# `MmdCall` in csrc/mmd.h, a line here for each group there. Packing is quicker than a `ctypes.Structure`.
_CALL = struct.Struct(
    "PPqqq"  # the rows
    "PPi"  # the labels
    "PqPPPPi"  # the pair weights
    "PPq"  # the kernels
    "PPP"  # the results
    "ii"  # threads and instruction set
)


class Labels(NamedTuple):
    """Integer labels, from which the kernel makes its `PairWeights` itself."""

    x: Tensor
    y: Tensor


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
    if not hasattr(library, "audoformer_call_size") or library.audoformer_call_size() != _CALL.size:
        raise RuntimeError("the C++ kernel was built from older source: reinstall audoformer")
    return library


@functools.cache
def supported_instruction_sets() -> tuple[str, ...]:
    supports = load_library().audoformer_supports
    return tuple(name for index, name in enumerate(INSTRUCTION_SETS) if supports(index))


def instruction_set() -> str:
    """The widest code path that this processor runs."""
    return supported_instruction_sets()[-1]


def loss_and_gradients(
    x: Tensor,
    y: Tensor,
    pairs: PairWeights,
    bandwidths: Tensor | None,
    weights: Tensor | None,
    need_grad: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """See `reference.loss_and_gradients`."""
    loss, grad_x, grad_y = run(x, y, pairs, bandwidths, weights, need_grad, need_grad)
    if grad_x is None or grad_y is None:
        return loss, loss.new_empty(0), loss.new_empty(0)
    return loss, grad_x, grad_y


def run(
    x: Tensor,
    y: Tensor,
    pairs: PairWeights | Labels,
    bandwidths: Tensor | None,
    weights: Tensor | None,
    need_grad_x: bool,
    need_grad_y: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The loss, never below 0 if it is biased, and only the gradients that are needed."""
    x, y = x.float().contiguous(), y.float().contiguous()
    loss = x.new_empty(())
    grad_x = torch.empty_like(x) if need_grad_x else None
    grad_y = torch.empty_like(y) if need_grad_y else None
    labels = (0, 0, False)
    if isinstance(pairs, Labels):
        x_labels, y_labels = pairs.x.long().contiguous(), pairs.y.long().contiguous()
        labels, pairs = (x_labels.data_ptr(), y_labels.data_ptr(), True), _PLAIN
    coefficients = pairs.coefficients
    call = _CALL.pack(
        x.data_ptr(),
        y.data_ptr(),
        x.shape[0],
        *y.shape,
        *labels,
        *((0, 1) if coefficients is None else (coefficients.data_ptr(), coefficients.shape[1])),
        *map(_address, (pairs.counted, pairs.order, pairs.group_starts, pairs.group_ends)),
        pairs.unbiased,
        *map(_address, (bandwidths, weights)),
        0 if bandwidths is None else bandwidths.shape[0],
        *map(_address, (loss, grad_x, grad_y)),
        torch.get_num_threads(),
        INSTRUCTION_SETS.index(instruction_set()),
    )
    status = load_library().audoformer_mmd(call)
    if status == _OUT_OF_MEMORY:
        raise MemoryError(f"no memory for the MMD of {x.shape[0]} + {y.shape[0]} rows of width {x.shape[1]}")
    if status == _UNSUPPORTED_INSTRUCTION_SET:
        raise RuntimeError(f"this processor does not support {instruction_set()}")
    return loss, grad_x, grad_y


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
