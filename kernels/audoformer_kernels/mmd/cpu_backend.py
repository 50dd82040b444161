"""The `cpu` back end: a ctypes binding of the C++ kernel in `csrc/`."""

import ctypes
import functools
import importlib.util

import torch
from torch import Tensor

from .pair_weights import PairWeights

_LIBRARY_MODULE = "audoformer_kernels._cpu_kernels"

# In the order of `InstructionSet` in csrc/mmd.h, slowest first.
INSTRUCTION_SETS = ("portable", "avx2", "avx512")

_OUT_OF_MEMORY = 1
_UNSUPPORTED_INSTRUCTION_SET = 2


class _Call(ctypes.Structure):
    """`MmdCall` in csrc/mmd.h."""

    _fields_ = (
        ("x", ctypes.c_void_p),
        ("y", ctypes.c_void_p),
        ("x_rows", ctypes.c_int64),
        ("y_rows", ctypes.c_int64),
        ("width", ctypes.c_int64),
        ("coefficients", ctypes.c_void_p),
        ("rank", ctypes.c_int64),
        ("counted", ctypes.c_void_p),
        ("order", ctypes.c_void_p),
        ("group_starts", ctypes.c_void_p),
        ("group_ends", ctypes.c_void_p),
        ("unbiased", ctypes.c_int32),
        ("bandwidths", ctypes.c_void_p),
        ("weights", ctypes.c_void_p),
        ("kernels", ctypes.c_int64),
        ("loss", ctypes.c_void_p),
        ("grad_x", ctypes.c_void_p),
        ("grad_y", ctypes.c_void_p),
        ("need_grad", ctypes.c_int32),
        ("threads", ctypes.c_int32),
        ("instruction_set", ctypes.c_int32),
    )


@functools.cache
def load_library() -> ctypes.CDLL:
    spec = importlib.util.find_spec(_LIBRARY_MODULE)
    if spec is None or spec.origin is None:
        raise RuntimeError("the C++ kernel was not built: install GCC or Clang, then reinstall audoformer")
    try:
        return ctypes.CDLL(spec.origin)
    except OSError as error:
        raise RuntimeError(f"the C++ kernel did not load ({error}): reinstall audoformer") from error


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
    x, y = x.float().contiguous(), y.float().contiguous()
    loss = x.new_empty(())
    grad_x = torch.empty_like(x) if need_grad else x.new_empty(0)
    grad_y = torch.empty_like(y) if need_grad else x.new_empty(0)
    call = _Call(
        x=x.data_ptr(),
        y=y.data_ptr(),
        x_rows=x.shape[0],
        y_rows=y.shape[0],
        width=x.shape[1],
        coefficients=_address(pairs.coefficients),
        rank=1 if pairs.coefficients is None else pairs.coefficients.shape[1],
        counted=_address(pairs.counted),
        order=_address(pairs.order),
        group_starts=_address(pairs.group_starts),
        group_ends=_address(pairs.group_ends),
        unbiased=pairs.unbiased,
        bandwidths=_address(bandwidths),
        weights=_address(weights),
        kernels=0 if bandwidths is None else bandwidths.shape[0],
        loss=loss.data_ptr(),
        grad_x=grad_x.data_ptr(),
        grad_y=grad_y.data_ptr(),
        need_grad=need_grad,
        threads=torch.get_num_threads(),
        instruction_set=INSTRUCTION_SETS.index(instruction_set()),
    )
    status = load_library().audoformer_mmd(ctypes.byref(call))
    if status == _OUT_OF_MEMORY:
        raise MemoryError(f"no memory for the MMD of {x.shape[0]} + {y.shape[0]} rows of width {x.shape[1]}")
    if status == _UNSUPPORTED_INSTRUCTION_SET:
        raise RuntimeError(f"this processor does not support {instruction_set()}")
    return loss, grad_x, grad_y


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
