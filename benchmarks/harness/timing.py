"""Times a call. Ours and the baseline get the same warm-up, the same time budget and the same statistic."""

import statistics
import time
from collections.abc import Callable

import torch

Call = Callable[[], object]

WARM_UP_SECONDS = 0.3
MEASURING_SECONDS = 1.5
FEWEST_ROUNDS = 3
MOST_ROUNDS = 2000


def finished(call: Call, device: torch.device) -> Call:
    """`call`, followed by a wait for the work that it queued."""
    if device.type != "cuda":
        return call

    def call_and_wait() -> None:
        call()
        torch.cuda.synchronize(device)

    return call_and_wait


def warm_up(call: Call) -> int:
    """Calls it until caches and clocks have settled, and returns how many rounds fit the time budget."""
    spent = latest = _seconds(call)
    while spent < WARM_UP_SECONDS:
        latest = _seconds(call)
        spent += latest
    return min(max(round(MEASURING_SECONDS / latest), FEWEST_ROUNDS), MOST_ROUNDS)


def median_seconds(call: Call, rounds: int | None = None) -> float:
    """Given `rounds`, it does not warm up."""
    return statistics.median(_seconds(call) for _ in range(rounds or warm_up(call)))


def _seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
