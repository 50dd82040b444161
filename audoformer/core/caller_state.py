"""Set the caller's torch state aside for the length of a public call.

It is in `core`, which imports nothing else of the project, so that `Adapter` can use it too.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

# A call changes things that are global to the process: the default dtype, the TF32 switches, the random
# generators and, while it traces a module, `nn.Module` itself. So calls from several threads take turns.
_ONE_CALL_AT_A_TIME = threading.RLock()


@contextmanager
def default_torch_state() -> Iterator[None]:
    """Run as in a fresh process: float32 on the CPU, with gradients and without autocast.

    Every public function is decorated with `@default_torch_state()`. Calls may nest, and the caller's state
    is put back afterwards.
    """
    with _ONE_CALL_AT_A_TIME, torch.inference_mode(False), torch.enable_grad(), ExitStack() as undo:
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)

        if torch.get_default_device().type != "cpu":  # the context slows every torch call a little
            undo.enter_context(torch.device("cpu"))

        for device_type in ("cpu", "cuda", "mps"):
            undo.callback(torch.set_autocast_enabled, device_type, torch.is_autocast_enabled(device_type))
            torch.set_autocast_enabled(device_type, False)
        # Autocast keeps its copies of the weights until the outermost block ends. Inside a block of the
        # caller's, training would go on using the copies that it made in its first step.
        if _open_autocast_blocks():
            undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
        yield


def _open_autocast_blocks() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
