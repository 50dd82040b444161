"""Times the host's work in each op's Triton path, with no card: `python -m benchmarks.host_share`.

The inputs are tiny and on the CPU. Each launch goes through Triton's launcher to a driver that does nothing.
"""

import importlib
import os

import torch

from benchmarks.harness.timing import in_turns
from tests.kernels.calls import tiny_calls
from tests.kernels.null_driver import pretend_card, run_with_null_driver


def time_calls() -> dict[str, float]:
    for op in ("mmd", "knn", "ema_norm", "augment"):
        importlib.import_module(f"audoformer_kernels.{op}.triton_backend")
    # This makes the ops accept CPU tensors. Their kernels are defined by now, so none is interpreted.
    os.environ["TRITON_INTERPRET"] = "1"
    pretend_card(86)
    torch.set_num_threads(1)
    device = torch.device("cpu")
    calls = tiny_calls(device, "triton")
    for call in calls.values():
        call()  # compiles
    return in_turns(calls, device)


if __name__ == "__main__":
    for name, seconds in run_with_null_driver(time_calls).items():
        print(f"{name:<28}{seconds * 1e6:5.0f} microseconds")
