"""Telling whether a run's actors are alive and computing, and when a wait has been too long."""

import math
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import ray

from distopt.errors import InputError
from distopt.runtime import tasks
from distopt.runtime.executor import WorkerLostError

Reachable = Callable[[Collection[str]], set[str]]
"""Which of these nodes accept a connection."""

VARIABLE = "DISTOPT_PATIENCE"
BUSY_FRACTION = 0.1
"""An actor that uses this much of a core is computing. An idle one uses about 0.01."""


class Timeouts:
    """The limits of one executor, in seconds. All are multiples of DISTOPT_PATIENCE."""

    def __init__(self) -> None:
        text = os.environ.get(VARIABLE, "10")
        try:
            self.silence = float(text)
            """How long an actor may leave a ping unanswered before its host is asked about it."""
        except ValueError:
            self.silence = math.nan
        if not 0 < self.silence < math.inf:
            raise InputError(f"{VARIABLE} must be a positive number of seconds, not {text!r}.")
        self.tick = self.silence / 20
        self.start = self.silence * 30
        """How long a process may take to start."""
        self._longest = 0.0

    def note(self, seconds: float) -> None:
        """Learn from a call that has ended."""
        self._longest = max(self._longest, seconds)

    def overdue(self, waited: float, idle: float) -> bool:
        """Whether a call is hung, though all are alive. For `idle` seconds nobody computed."""
        return idle > max(self.silence * 30, self._longest * 10) or waited > max(
            self.silence * 2160, self._longest * 100
        )


@dataclass
class Actor:
    handle: Any
    node: str
    name: str
    pid: int | None = None
    """Known once it has started."""


class Heartbeat:
    """Of one actor during one wait. Times are seconds since that began.

    Code that holds the interpreter lock keeps an actor from answering pings. So before a silent
    actor is given up, a task on its host reads its CPU time.
    """

    def __init__(self, reachable: Reachable, actor: Actor, timeouts: Timeouts) -> None:
        self._reachable, self._actor, self._timeouts = reachable, actor, timeouts
        self._asked: list[Any] = []  # a ping, and perhaps the task
        self._heard = self._checked = 0.0
        self._cpu_seconds = float("inf")

    def computing(self, now: float) -> bool:
        """Whether it has been seen to compute since the last call."""
        busy = False
        if answered := self._asked and ray.wait(self._asked, timeout=0)[0]:
            if (used := ray.get(answered[0])) is None:
                raise self._lost(now, "its process is stopped")
            busy = used - self._cpu_seconds > BUSY_FRACTION * (now - self._heard)
            self._cpu_seconds, self._heard, self._checked = used, now, now
            del self._asked[self._asked.index(answered[0]) :]
        elif self._asked and now - self._checked >= self._timeouts.silence:
            self._check_host(now)
        self._asked = self._asked or [self._actor.handle.heartbeat.remote()]
        return busy

    def _check_host(self, now: float) -> None:
        actor, self._checked = self._actor, now
        if not self._reachable([actor.node]):
            raise self._lost(now, "its host cannot be reached")
        if now - self._heard >= self._timeouts.start:
            raise self._lost(now, "its host does not say why" if actor.pid else "has not started")
        if actor.pid and len(self._asked) == 1:
            self._asked.append(tasks.task(tasks.cpu_seconds, actor.node).remote(actor.pid))

    def _lost(self, now: float, reason: str) -> WorkerLostError:
        return WorkerLostError(
            f"{self._actor.name} has not answered for {now - self._heard:.0f} s, and {reason} "
            f"({VARIABLE} sets the limit)."
        )
