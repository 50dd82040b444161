"""Read images ahead of their use, on all the cores.

Pillow parses headers in Python, so threads stop scaling at a few cores. Forked processes put their pixels in
an anonymous mapping, which is neither pickled nor counted against Docker's 64 MB of shared memory.
"""

import gc
import mmap
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch

from audoformer.data import decoding
from audoformer.data.sources import Fetched, File, Member, Source
from audoformer.errors import TrainingError
from audoformer.runtime.launch import STOPPING_SIGNALS, usable_cores

Result = TypeVar("Result")

_MOST_WORKERS = 32
_WORTH_A_PROCESS = 128  # images, whose reading repays a fork
_LONGEST_TASK = 16
_BYTES_A_PIXEL = 8  # in a worker: a dataset's own picture, and an upright copy
_task: Callable[..., Any]


def read_ahead(
    read: Callable[[Source, np.ndarray], Result],
    sources: Sequence[Source],
    order: Iterable[int],
    count: int,
    slot_bytes: int,
    ahead: int,
) -> Generator[tuple[int, Result, np.ndarray], None, None]:
    """For each of the `count` positions in `order`: what `read` returned, and the slot that it filled.

    A slot is valid until the next is asked for. At least `ahead` images are read beside the caller's work.
    """
    workers, forks = _workers_for(sources, count, ahead)
    length = min(max(count // (4 * workers), 1), _LONGEST_TASK) if workers else 1
    tasks = max(2 * workers, ahead // length) + 1
    slots = np.frombuffer(mmap.mmap(-1, tasks * length * max(slot_bytes, 1)), np.uint8)
    ring = slots.reshape(tasks, length, -1)

    def task(turn: int, positions: list[int], fetched: dict[int, Source]) -> list[Result]:
        return [
            read(fetched.get(at, sources[at]), slot) for at, slot in zip(positions, ring[turn], strict=False)
        ]

    if not workers:
        yield from ((at, task(0, [at], {})[0], ring[0, 0]) for at in order)
        return
    pool = _processes(workers, task) if forks else ThreadPoolExecutor(workers)
    started: deque[tuple[int, list[int], Future[list[Result]]]] = deque()
    remaining = iter(order)

    def start(turn: int) -> None:
        if positions := list(islice(remaining, length)):
            # Members without a size are compressed together, and every process would inflate them all.
            packed = {
                at: s
                for at, s in ((at, sources[at]) for at in positions if forks)
                if isinstance(s, Member) and not s.size
            }
            fetched: dict[int, Source] = {at: Fetched(member) for at, member in packed.items()}
            started.append(
                (turn, positions, pool.submit(_run_task if forks else task, turn, positions, fetched))
            )

    try:
        for turn in range(tasks):
            start(turn)
        while started:
            turn, positions, future = started.popleft()
            yield from zip(positions, future.result(), ring[turn], strict=False)
            start(turn)
    except BrokenExecutor as error:
        raise TrainingError(
            "A process that reads the images was killed, perhaps for want of memory."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _workers_for(sources: Sequence[Source], count: int, ahead: int) -> tuple[int, bool]:
    """How many, and whether they are processes. With none, the caller reads."""
    cores = min(usable_cores(), _MOST_WORKERS)
    # Only Linux forks safely, and a daemon may have no children.
    may_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    processes = min(cores, count // _WORTH_A_PROCESS) * may_fork
    if not (pixels := [getattr(item, "pixel_count", 0) for item in sources if not isinstance(item, File)]):
        return (processes, True) if processes >= min(cores, 4) else (cores, False)
    # A `Dataset` may not bear threads. It is forked only to feed a card, once its pictures' sizes are known.
    fitting = max(decoding.BYTES_AT_ONCE // (_BYTES_A_PIXEL * max(*pixels, 1)), 1)
    return min(processes, fitting) * bool(ahead and all(pixels)), True


def _processes(count: int, task: Callable[..., Any]) -> Executor:
    context = multiprocessing.get_context("fork")
    gate = decoding.Gate(context.Condition(), context.RawValue("q"))
    return ProcessPoolExecutor(count, context, _start_worker, (task, gate))


def _start_worker(task: Callable[..., Any], gate: decoding.Gate) -> None:
    global _task
    _task, decoding.GATE = task, gate
    torch.set_num_threads(1)
    # The parent's threads are gone here, so the locks of its progress bar and its objects may never open.
    sys.stderr = sys.__stderr__
    gc.freeze()
    # Ctrl-C and `timeout` signal the whole group, and a trainer needs its readers to finish its step.
    os.setpgrp()
    for number in STOPPING_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    """An orphan would hold the run folder's lock for good."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run_task(*arguments: Any) -> Any:
    return _task(*arguments)
