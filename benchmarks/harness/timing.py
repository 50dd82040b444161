"""Times a call. Ours and the baseline get the same warm-up, the same time budget and the same statistic."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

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
    """The median time of `call`. Without `rounds`, it first warms up and chooses their number."""
    return statistics.median(_seconds(call) for _ in range(rounds or warm_up(call)))


def in_turns(calls: Mapping[str, Call], device: torch.device, turns: int = FEWEST_ROUNDS) -> dict[str, float]:
    """Each call's median seconds. The calls take turns, so that a drift in speed affects all alike."""
    calls = {name: finished(call, device) for name, call in calls.items()}
    rounds_per_turn = {name: max(warm_up(call) // (2 * turns), 1) for name, call in calls.items()}
    medians: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(turns):
        for name, call in calls.items():
            medians[name].append(median_seconds(call, rounds_per_turn[name]))
    return {name: statistics.median(times) for name, times in medians.items()}


def timed_python(*arguments: object) -> tuple[float, bytes]:
    """The seconds from a new process's start to its exit, and what it printed."""
    start = time.perf_counter()
    output = subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.PIPE).stdout
    return time.perf_counter() - start, output


def timed_adapt(out: Path, *arguments: object) -> tuple[float, dict[str, Any]]:
    """The seconds that `adapt` takes as a process, and the summary that it writes into `out`."""
    seconds, _ = timed_python("-m", "audoformer", "adapt", "--out", out, *arguments)
    return seconds, json.loads((out / "summary.json").read_text())


def _seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
