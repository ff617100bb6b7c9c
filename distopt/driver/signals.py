"""Ctrl-C and SIGTERM, held back until the run has been saved."""

import signal
import threading
from typing import Any, Self


class Signals:
    """The first signal is noted in `number`. A second one acts at once."""

    def __init__(self) -> None:
        self.number: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def deliver(self) -> None:
        """End the program as the signal would have, if there was one."""
        if self.number == signal.SIGINT:
            raise KeyboardInterrupt
        if self.number is not None:
            raise SystemExit(128 + self.number)

    def _note(self, number: int, _: object) -> None:
        # Schedulers send SIGTERM to the job and to each of its processes, which is one request.
        again, self.number = self.number is not None and number == signal.SIGINT, number
        if again:
            self.deliver()
