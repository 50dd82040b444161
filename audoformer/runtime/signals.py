"""Hold Ctrl-C and SIGTERM back until the step in hand is done and saved."""

import signal
import threading
from typing import Any

from audoformer.runtime.launch import STOPPING_SIGNALS


class HeldSignals:
    """Holds one stopping signal, and passes it to the usual handler on leaving. A second one acts at once."""

    def __init__(self) -> None:
        self.received = 0
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "HeldSignals":
        if threading.current_thread() is threading.main_thread():
            held = [
                number
                for number in STOPPING_SIGNALS
                if signal.getsignal(number) not in (None, signal.SIG_IGN)
            ]
            self._handlers = {number: signal.signal(number, self._hold) for number in held}
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._restore()
        if self.received and failure is None:
            signal.raise_signal(self.received)

    def _hold(self, number: int, _: object) -> None:
        self.received = number
        self._restore()

    def _restore(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
