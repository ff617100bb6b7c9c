"""Telling whether a run's actors are alive, and computing, while the driver waits for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray

from distopt.runtime import tasks
from distopt.runtime.cluster import Cluster
from distopt.runtime.faults import WorkerLostError
from distopt.runtime.timeouts import VARIABLE, Timeouts

BUSY_FRACTION = 0.1
"""An actor that uses this much of a core is computing. An idle one uses about 0.01."""


@dataclass
class Actor:
    handle: Any
    node: str
    name: str
    pid: int | None = None
    """Known once it has started."""


class HeartbeatMonitor:
    """Of one wait. Times are seconds since that began."""

    def __init__(self, cluster: Cluster, actors: Sequence[Actor], timeouts: Timeouts) -> None:
        self._heartbeats = [_Heartbeat(cluster, actor, timeouts) for actor in actors]

    def computing(self, now: float) -> bool:
        """Whether any actor has been seen to compute since the last call."""
        return sum(heartbeat.computing(now) for heartbeat in self._heartbeats) > 0


class _Heartbeat:
    """Code that holds the interpreter lock keeps an actor from answering pings.

    So before a silent actor is given up, a task on its host reads its CPU time.
    """

    def __init__(self, cluster: Cluster, actor: Actor, timeouts: Timeouts) -> None:
        self._cluster, self._actor, self._timeouts = cluster, actor, timeouts
        self._asked: list[Any] = []  # a ping, and perhaps the task
        self._heard = self._checked = 0.0
        self._cpu_seconds = float("inf")

    def computing(self, now: float) -> bool:
        busy = False
        if answered := self._asked and ray.wait(self._asked, timeout=0)[0]:
            if (used := ray.get(answered[0])) is None:
                raise self._lost(now, "its process is stopped")
            busy = used - self._cpu_seconds > BUSY_FRACTION * (now - self._heard)
            self._cpu_seconds, self._heard, self._checked = used, now, now
            del self._asked[self._asked.index(answered[0]) :]
        elif self._asked and now - self._checked >= self._timeouts.silence:
            self._check_host(now)
        self._asked = self._asked or [self._actor.handle.pulse.remote()]
        return busy

    def _check_host(self, now: float) -> None:
        actor, self._checked = self._actor, now
        if not self._cluster.reachable([actor.node]):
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
