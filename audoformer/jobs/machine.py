"""Refuse what this machine cannot run, and name the flag that avoids a failure."""

import importlib.util
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from audoformer.data.loaders.decoder import require_loader
from audoformer.errors import InputError, TrainingError
from audoformer.reporting import Reporter
from audoformer.runtime import hardware
from audoformer.settings import Settings
from audoformer_kernels import knn

# As PyTorch's allocators, cuBLAS, cuDNN, nvJPEG and DALI put it.
_OUT_OF_MEMORY = re.compile(
    "out of memory|not enough memory|can(no|')t allocate|alloc(ation|ator)?[_ ]fail", re.IGNORECASE
)


def check_machine(settings: Settings, reporter: Reporter) -> torch.device:
    """The device, once everything that was asked for by name is known to run on it."""
    device = hardware.choose_device(settings.device)
    for warning in hardware.device_warnings(settings.device, device):
        reporter.warn(warning)
    hardware.choose_precision(settings.precision, device)
    if settings.precision == "int8" and settings.compile:
        raise InputError("--precision int8 cannot go with --compile.")
    require_loader(settings.loader)
    if settings.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise InputError("--tensorboard needs TensorBoard: pip install tensorboard")
    if settings.knn != "auto":
        try:
            knn.resolve_backend(device, settings.knn)
        except (ImportError, ValueError) as error:
            raise InputError(f"--knn {settings.knn}: {error}") from error
    return device


@contextmanager
def running(settings: Settings) -> Iterator[None]:
    """Wraps a job's work: it keeps --precision fp32 exact, and names the flags that avoid lack of memory."""
    try:
        with hardware.without_tf32() if settings.precision == "fp32" else nullcontext():
            yield
    except (RuntimeError, MemoryError) as error:
        exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if exhausted or _OUT_OF_MEMORY.search(str(error)):
            raise TrainingError(
                "Out of memory. A smaller --batch-size lowers the need. In training, so do "
                "--grad-checkpoint, --train-blocks 2, a smaller --image-size and --cache-gib 0."
            ) from error
        raise
