"""Read images ahead of their use, on all the cores.

Pillow parses headers in Python, so threads stop scaling at a few cores. Forked processes put their pixels in
an anonymous mapping, which is neither pickled nor counted against Docker's 64 MB of shared memory.
"""

import gc
import mmap
import multiprocessing
import os
import random
import signal
import stat
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from audoformer.data import decoding
from audoformer.data.single_image import ReadImage, SingleImageReader
from audoformer.data.sources import Fetched, File, Member, Source
from audoformer.errors import TrainingError
from audoformer.runtime.launch import STOPPING_SIGNALS, usable_cores

Result = TypeVar("Result")

_MOST_WORKERS = 32
_MOST_FOR_ITEMS_OF_UNKNOWN_SIZE = 8
_WORTH_A_PROCESS = 128  # images, whose reading repays a fork
_LONGEST_TASK = 16  # images
_BYTES_A_PIXEL = 8  # in a worker: a dataset's own image, and an upright copy
_task: Callable[..., Any]
"""In a forked worker, the function to run. It is inherited, so nothing that it refers to is pickled."""


def read_images(
    reader: SingleImageReader, sources: Sequence[Source], rows: Sequence[int], ahead: int
) -> Generator[ReadImage, None, None]:
    """The images at these `rows`, in order, good and bad. One's data is valid until the next is asked for."""
    with closing(read_ahead(reader, sources, rows, len(rows), reader.buffer_bytes, ahead)) as results:
        for row, info, buffer in results:
            source = sources[row]
            if info.problem and not isinstance(source, File):
                # A dataset may need what only this process has, such as a card or a database connection.
                info = reader(source, buffer)
            yield ReadImage(row, source, info, buffer[: info.data_bytes])


def read_ahead(
    read: Callable[[Source, np.ndarray], Result],
    sources: Sequence[Source],
    order: Iterable[int],
    count: int,
    buffer_bytes: int,
    ahead: int,
) -> Generator[tuple[int, Result, np.ndarray], None, None]:
    """For each of the `count` rows in `order`: the row, what `read` returned, and the buffer that it filled.

    A buffer is valid until the next is asked for. At least `ahead` images are read beside the caller's work.
    """
    workers, forks = _workers_for(sources, count)
    if not workers:
        buffer = np.empty(buffer_bytes, np.uint8)
        for row in order:
            yield row, read(sources[row], buffer), buffer
        return

    # Each task reads a few images into one slot of a ring, which is reused once the caller is done with it.
    task_length = min(max(count // (4 * workers), 1), _LONGEST_TASK)
    slots = max(2 * workers, ahead // task_length) + 1
    memory = mmap.mmap(-1, slots * task_length * max(buffer_bytes, 1))
    ring = np.frombuffer(memory, np.uint8).reshape(slots, task_length, -1)
    seed = torch.initial_seed()

    def task(slot: int, rows: list[int], fetched: dict[int, Source]) -> list[Result]:
        results = []
        for row, buffer in zip(rows, ring[slot], strict=False):
            source = fetched.get(row, sources[row])
            if not isinstance(source, File):  # only forked workers get these
                _seed_transforms(seed + row)
            results.append(read(source, buffer))
        return results

    pool = _fork(workers, task) if forks else ThreadPoolExecutor(workers)
    started: deque[tuple[int, list[int], Future[list[Result]]]] = deque()
    remaining = iter(order)

    def start(slot: int) -> None:
        rows = list(islice(remaining, task_length))
        if not rows:
            return
        if forks:
            future = pool.submit(_run_task, slot, rows, _fetch_packed(sources, rows))
        else:
            future = pool.submit(task, slot, rows, {})
        started.append((slot, rows, future))

    try:
        for slot in range(slots):
            start(slot)
        while started:
            slot, rows, future = started.popleft()
            yield from zip(rows, future.result(), ring[slot], strict=False)
            start(slot)
    except BrokenExecutor as error:
        raise TrainingError(
            "A process that reads the images was killed, perhaps for want of memory."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _workers_for(sources: Sequence[Source], count: int) -> tuple[int, bool]:
    """How many workers read `count` images, and whether they are processes. With none, the caller reads."""
    cores = min(usable_cores(), _MOST_WORKERS)
    # Only Linux forks safely, and a daemon may have no children.
    may_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    processes = min(cores, count // _WORTH_A_PROCESS) if may_fork else 0
    item_sizes = [source.pixel_count for source in sources if not isinstance(source, File)]
    if not item_sizes:
        return (processes, True) if processes >= min(cores, 4) else (cores, False)

    # A `Dataset` has to bear the processes of a `DataLoader`, but need not bear threads. It decodes its own
    # images, so their memory can be bounded only by the number of workers.
    if max(item_sizes):
        most = max(decoding.BYTES_AT_ONCE // (_BYTES_A_PIXEL * max(item_sizes)), 1)
    else:
        most = _MOST_FOR_ITEMS_OF_UNKNOWN_SIZE
    return (min(processes, most) if processes > 1 else 0), True


def _fetch_packed(sources: Sequence[Source], rows: list[int]) -> dict[int, Source]:
    """Read here the members that are compressed together, or every process would inflate them all."""
    fetched: dict[int, Source] = {}
    for row in rows:
        source = sources[row]
        if isinstance(source, Member) and not source.size:
            fetched[row] = Fetched(source)
    return fetched


def _seed_transforms(seed: int) -> None:
    """Make a dataset's random transforms follow the caller's seed, whichever worker gets the item."""
    seed %= 2**32
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def _fork(count: int, task: Callable[..., Any]) -> Executor:
    context = multiprocessing.get_context("fork")
    gate = decoding.Gate(context.Condition(), context.RawValue("q"))
    return ProcessPoolExecutor(count, context, _start_worker, (task, gate))


def _start_worker(task: Callable[..., Any], gate: decoding.Gate) -> None:
    global _task
    _task = task
    decoding.GATE = gate
    torch.set_num_threads(1)
    # The parent's threads are gone here, so the locks of its progress bar and its objects may never open.
    sys.stderr = sys.__stderr__
    gc.freeze()
    _stop_sharing_files()
    # Ctrl-C and `timeout` signal the whole group, and a trainer needs its readers to finish its step.
    os.setpgrp()
    for number in STOPPING_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _stop_sharing_files() -> None:
    """Give this worker its own position in each file that is open for reading, and cut it off from sockets.

    Forked processes share both. A dataset that holds one open would get the bytes of another worker's image.
    """
    for link in list(Path("/proc/self/fd").iterdir()):
        descriptor = int(link.name)
        if descriptor <= 2:  # the standard streams
            continue
        with suppress(OSError):  # the descriptor of the listing itself is closed by now
            kind = os.fstat(descriptor).st_mode
            is_readable = link.lstat().st_mode & stat.S_IRUSR  # the link shows how the file was opened
            is_writable = link.lstat().st_mode & stat.S_IWUSR
            if stat.S_ISREG(kind) and is_readable and not is_writable:
                own = os.open(link, os.O_RDONLY)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            elif stat.S_ISSOCK(kind):
                own = os.open(os.devnull, os.O_RDWR)
            else:
                continue
            os.dup2(own, descriptor)
            os.close(own)


def _end_with_the_parent() -> None:
    """An orphan would hold the run folder's lock for good."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run_task(*arguments: Any) -> Any:
    return _task(*arguments)
