"""Checks a GPU back end against the reference before `auto` relies on it."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

# Runs one small case on the named back end and returns its outputs, gradients included. It draws its inputs
# from the generator, which is on the CPU and seeded alike for every back end.
Trial = Callable[[str, torch.device, torch.Generator], Sequence[torch.Tensor]]

_Function = TypeVar("_Function", bound=Callable[..., object])

# The trial looks for a broken card, driver or compiler, so it has to let TF32 and half precision pass.
_TOLERANCE = 2e-2

# Whether each (op, back end, device) that has been tried passed its trial.
_verdicts: dict[tuple[str, str, torch.device], bool] = {}


def constant_when_compiling(function: _Function) -> _Function:
    """Makes `torch.compile` call `function` while tracing and keep the result."""
    # The mark that torch.compiler.assume_constant_result sets. Calling that would import Dynamo and Triton.
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiling
def first_working(op: str, device: torch.device, candidates: Sequence[str], trial: Trial) -> str:
    """Returns the first of `candidates` whose `trial` agrees with that of "reference" on `device`.

    The last candidate is the fallback and is not tried. Each of the others is tried once a device, and
    warned about if it fails. During CUDA graph capture nothing can be tried, so an untried one is skipped.
    """
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    for backend in candidates[:-1]:
        key = (op, backend, device)
        if key not in _verdicts and not _is_capturing(device):
            problem = _find_problem(trial, backend, device)
            _verdicts[key] = problem is None
            if problem is not None:
                message = f"{op}: not using the {backend} back end on {device}, because {problem}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        if _verdicts.get(key):
            return backend
    return candidates[-1]


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _find_problem(trial: Trial, backend: str, device: torch.device) -> str | None:
    def matches_reference() -> bool:
        # The caller may be autograd's own thread for this device, which is waiting for us.
        with torch.autograd.set_multithreading_enabled(False):
            actual = trial(backend, device, torch.Generator().manual_seed(0))
            expected = trial("reference", device, torch.Generator().manual_seed(0))
        return all(_close(*pair) for pair in zip(actual, expected, strict=True))

    # Autocast, no_grad, fake tensors and the dispatcher's state inside an op are all thread-local,
    # so a new thread runs the trial the same way whoever the caller is.
    with ThreadPoolExecutor(max_workers=1) as thread:
        try:
            agrees = thread.submit(matches_reference).result()
        except Exception as error:
            return f"it failed on a small case ({type(error).__name__}: {error})"
    return None if agrees else "it disagrees with the reference on a small case"


def _close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    if not expected.is_floating_point():
        return torch.equal(actual, expected)
    error = (actual.double() - expected.double()).abs().max()
    return bool(error <= _TOLERANCE * expected.abs().max())
