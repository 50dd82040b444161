"""Progress bars, notes and warnings. They go to standard error, so standard output stays parseable."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from audoformer.runtime.launch import is_writer

Item = TypeVar("Item")
_NOT_STORED = (
    "There were warnings about the images or their labels. They may name files, so they were shown on the "
    "terminal and are not stored."
)
_CONTROL_CODES = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"


def printable(text: str) -> str:
    """With the codes that a terminal would obey, or that turn text around, spelt out. Names may hold them."""
    return re.sub(_CONTROL_CODES, lambda code: ascii(code[0])[1:-1], text)


class Reporter:
    """Shows the progress of one job, and keeps its warnings."""

    def __init__(self, quiet: bool = False) -> None:
        self.warnings: list[str] = []
        self.warnings_without_names: list[str] = []
        """The warnings in the form that a source run stores, which holds no image's name or path."""
        self._may_name_images = False
        self._warned: set[str] = set()
        quiet = quiet or not is_writer()
        # File and class names are users' text: none of it may be read as markup.
        self._console = Console(stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False)
        self._bars = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            speed_estimate_period=600,
            disable=quiet or not (self._console.is_terminal or self._console.is_jupyter),
        )

    def say(self, message: str, style: str | None = None) -> None:
        self._console.print(printable(message), style=style, soft_wrap=True)

    def warn(self, message: str, without_names: str | None = None) -> None:
        """Show a warning, once, and keep it. `without_names` is the same warning with no image named."""
        if message in self._warned:
            return
        self._warned.add(message)
        self.warnings.append(message)
        self.say(f"Warning: {message}", style="yellow")
        if without_names is None:
            without_names = _NOT_STORED if self._may_name_images else message
        if without_names not in self.warnings_without_names:
            self.warnings_without_names.append(without_names)

    @contextmanager
    def naming_images(self) -> Iterator[None]:
        """Any warning within may name an image, so its text is kept out of `warnings_without_names`."""
        before = self._may_name_images
        self._may_name_images = True
        try:
            yield
        finally:
            self._may_name_images = before

    @contextmanager
    def relaying_warnings(self) -> Iterator[None]:
        """Make the kernels' warnings (a back end that was passed over) the run's own."""
        with warnings.catch_warnings(record=True) as caught:
            yield
        for warning in caught:
            self.warn(str(warning.message))

    @contextmanager
    def showing_bars(self) -> Iterator[None]:
        if self._bars.disable:
            yield
        else:
            with self._bars:
                yield

    @contextmanager
    def counting(self, description: str, total: int | None, done: int = 0) -> Iterator[Callable[[], None]]:
        """A bar, and the function that advances it."""
        task = self._bars.add_task(description, total=total, completed=done)
        try:
            yield lambda: self._bars.advance(task)
        finally:
            self._bars.remove_task(task)

    def track(self, items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
        with self.counting(description, len(items) if isinstance(items, Sized) else total) as advance:
            for item in items:
                yield item
                advance()
