"""Ctrl-C, SIGTERM and SIGHUP, held back until the run has been saved."""

import signal
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, Self, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

GRACE_SECONDS = 3.0
"""How long work that is under way may go on after a signal."""


class Interrupted(BaseException):
    """A call was abandoned after a signal, so whatever served it is in no state to go on."""


class Signals:
    """The first signal is noted in `number`. A second Ctrl-C acts at once."""

    def __init__(self) -> None:
        self.number: int | None = None
        self._previous: dict[int, Any] = {}
        self._interruptible = False

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handle(signal.SIGINT, self._note)
            self._handle(signal.SIGTERM, self._note)
            if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
                self._handle(signal.SIGHUP, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        if signal.SIGALRM in self._previous:
            signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in list(self._previous.items()):
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def interruptible(self, call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Make a call, and raise `Interrupted` if it outlasts a signal's grace period."""
        try:
            if self.number:
                self._start_grace()
            self._interruptible = True
            return call(*args, **kwargs)
        except KeyboardInterrupt:
            if self.number is None:
                raise
            raise Interrupted from None
        finally:
            self._interruptible = False

    def deliver(self) -> None:
        """End the program as the signal would have, if there was one."""
        if self.number == signal.SIGINT:
            raise KeyboardInterrupt
        if self.number is not None:
            raise SystemExit(128 + self.number)

    def _handle(self, number: int, handler: Callable[[int, Any], None]) -> None:
        self._previous.setdefault(number, signal.signal(number, handler))

    def _note(self, number: int, _: object) -> None:
        # Schedulers send SIGTERM to the job and to each of its processes, which is one request.
        first, self.number = self.number is None, number
        if not first and number == signal.SIGINT:
            self.deliver()
        if first and self._interruptible:
            self._start_grace()

    def _start_grace(self) -> None:
        self._handle(signal.SIGALRM, self._expire)
        signal.setitimer(signal.ITIMER_REAL, GRACE_SECONDS, GRACE_SECONDS)

    def _expire(self, *_: object) -> None:
        if self._interruptible:
            raise KeyboardInterrupt  # the one exception that Ray's waits pass on as it is
