"""Replaces what talks to the driver: `torch.cuda`, autocast, the compiler and Triton's launcher."""

import threading
import time
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.simulated_card.placement import Card, Waits, applying_rules, on_card, tensors_in

# The kernels choose their tiles by these, which are an RTX 3090's.
_PROPERTIES = SimpleNamespace(
    name="simulated card", major=8, minor=6, multi_processor_count=82, total_memory=24 * 2**30
)


def _nothing(*args, **kwargs):
    return None


def _always(value):
    return lambda *args, **kwargs: value


class _Event:
    __init__ = wait = _nothing
    query = _always(True)
    synchronize = Waits.wait

    def record(self, stream=None):
        self.seconds = time.perf_counter()

    def elapsed_time(self, later):
        return 1000 * (later.seconds - self.seconds)


class _Stream:
    __init__ = wait_stream = wait_event = _nothing
    synchronize = Waits.wait
    is_capturing = _always(False)


class _Guard(nullcontext):
    def __init__(self, *args, **kwargs):
        super().__init__()


_CUDA = {
    "is_available": _always(True),
    "device_count": _always(1),
    "current_device": _always(0),
    "get_device_name": _always(_PROPERTIES.name),
    "get_device_capability": _always((_PROPERTIES.major, _PROPERTIES.minor)),
    "get_device_properties": _always(_PROPERTIES),
    "get_arch_list": _always(["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]),
    "is_bf16_supported": _always(True),
    "is_current_stream_capturing": _always(False),
    "mem_get_info": _always((_PROPERTIES.total_memory, _PROPERTIES.total_memory)),
    "memory_reserved": _always(0),
    "get_rng_state": lambda device=None: torch.get_rng_state(),  # the card draws from the host's generator
    "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    "set_device": _nothing,
    "empty_cache": _nothing,
    "synchronize": Waits.wait,
    "set_sync_debug_mode": Waits.set_mode,
    "current_stream": _Stream,
    "Stream": _Stream,
    "Event": _Event,
    "stream": _Guard,
    "device": _Guard,
    "device_of": _Guard,
}
_ACCELERATOR = {
    "current_device_index": _always(0),
    "set_device_index": _nothing,
    "current_stream": _Stream,
    "device_count": _always(1),
}
_AUTOCAST = ("is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype")


def _using_cpu_autocast(switch):
    """Redirects an autocast getter or setter for the card to the CPU's state, whose rules then apply."""
    return lambda kind="cuda", *values: switch("cpu" if kind == Card.device.type else kind, *values)


def _uncompiled(function=None, **options):
    return _uncompiled if function is None else function


def replacements():
    """(owner, name, value) for each attribute to patch."""
    if Card.device.type == "cuda":
        yield from ((torch.cuda, name, value) for name, value in _CUDA.items())
    else:
        yield torch.backends.mps, "is_available", _always(True)
        yield from ((torch.mps, name, _CUDA[name]) for name in ("get_rng_state", "set_rng_state"))
        yield torch.mps, "manual_seed", _nothing
        yield torch.mps, "recommended_max_memory", _always(_PROPERTIES.total_memory)
    yield from ((torch.accelerator, name, value) for name, value in _ACCELERATOR.items())
    yield from ((torch, name, _using_cpu_autocast(getattr(torch, name))) for name in _AUTOCAST)
    yield torch, "compile", _uncompiled
    yield torch.compiler, "cudagraph_mark_step_begin", _nothing
    start = threading.Thread.start

    def start_under_the_rules(thread):
        thread.run = applying_rules()(thread.run)
        start(thread)

    yield threading.Thread, "start", start_under_the_rules


def triton_replacements():
    from triton.runtime.interpreter import GridExecutor

    interpret = GridExecutor.__call__

    def launch(executor, *args, **kwargs):
        if not all(map(on_card, tensors_in(args, kwargs))):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        with _disable_current_modes():
            interpret(executor, *args, **kwargs)

    yield GridExecutor, "__call__", launch
