"""A device that reports `cuda`, computes on the CPU, and raises as PyTorch does on a misplaced tensor.

It proves placement only. It says nothing of a GPU's speed, memory, rounding or streams, and it has no CUDA
graphs, NCCL, DALI or FAISS. Triton runs in its interpreter, `torch.compile` returns what it is given, and a
pickled tensor comes back on the host.
"""

import importlib.util
import os
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest
import torch

from audoformer_kernels import selection
from tests.simulated_card import runtime, tensors
from tests.simulated_card.placement import Card, Waits, applying_rules


def _fill_lookup_tables():
    """PyTorch caches tables of its own functions on first use. They must not record our replacements."""
    import torch._dynamo.trace_rules
    import torch.utils._device

    torch.utils._device._device_constructors()
    torch.jit._builtins._get_builtin_table()


class _Verdicts(dict):
    """Replaces the ops' record of their self-checks, so that the `absent` back ends count as failed."""

    def __init__(self, *absent):
        self.absent = absent

    def __contains__(self, key):
        return key[1] in self.absent or super().__contains__(key)


_WITH_TRITON = _Verdicts("faiss")
_WITHOUT_TRITON = _Verdicts("faiss", "triton")


@contextmanager
def simulated_card(triton=True, kind="cuda"):
    """Yields the device. Without `triton`, whose interpreter is slow, `auto` takes the plain PyTorch ops.

    As `kind` "mps", it also refuses float64 and CSR tensors.
    """
    _fill_lookup_tables()
    with mock.patch.object(Card, "device", torch.device(kind, 0)), _replacing(triton):
        yield Card.device


@contextmanager
def _replacing(triton):
    interprets = os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton")
    replaced = [
        *tensors.replacements(),
        *runtime.replacements(),
        *(runtime.triton_replacements() if interprets else ()),
        (selection, "_verdicts", _WITH_TRITON if triton and interprets else _WITHOUT_TRITON),
    ]
    with pytest.MonkeyPatch.context() as modules, ExitStack() as stack:
        modules.setitem(sys.modules, "nvidia.dali", None)
        for owner, name, value in replaced:
            stack.enter_context(mock.patch.object(owner, name, value))
        stack.callback(Waits.set_mode, "default")
        stack.enter_context(applying_rules())
        yield
