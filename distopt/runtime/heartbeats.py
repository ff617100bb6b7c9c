"""Telling whether a team's actors are alive, and computing, while the driver waits for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray

from distopt.runtime import tasks
from distopt.runtime.cluster import Cluster
from distopt.runtime.faults import WorkerLostError
from distopt.runtime.timeouts import VARIABLE, Timeouts

BUSY_SHARE = 0.1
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

    def __init__(self, cluster: Cluster, actors: Sequence[Actor], patience: Timeouts) -> None:
        self._pulses = [_Pulse(cluster, actor, patience) for actor in actors]

    def computing(self, now: float) -> bool:
        """Whether any actor has been seen to compute since the last call."""
        asked = [ref for pulse in self._pulses for ref in (pulse.ping, pulse.look) if ref]
        answered = set(ray.wait(asked, num_returns=len(asked), timeout=0)[0]) if asked else set()
        return sum(pulse.computing(answered, now) for pulse in self._pulses) > 0


class _Pulse:
    """Code that holds the interpreter lock keeps an actor from answering pings.

    So before a silent actor is given up, another process on its host takes a look at it.
    """

    def __init__(self, cluster: Cluster, actor: Actor, patience: Timeouts) -> None:
        self._cluster, self._actor, self._patience = cluster, actor, patience
        self.ping: Any = None
        self.look: Any = None
        self._heard = self._checked = 0.0
        self._used: float | None = None

    def computing(self, answered: set[Any], now: float) -> bool:
        busy = False
        if self.ping in answered:
            busy, self.ping, self.look = self._hear(ray.get(self.ping), now), None, None
        elif self.look in answered:
            if (used := ray.get(self.look)) is None:
                raise self._lost(now, "its process is stopped")
            busy, self.look = self._hear(used, now), None
        elif self.ping and now - self._checked >= self._patience.silence:
            self._check(now)
        self.ping = self.ping or self._actor.handle.pulse.remote()
        return busy

    def _hear(self, used: float, now: float) -> bool:
        busy = self._used is not None and used - self._used > BUSY_SHARE * (now - self._heard)
        self._used, self._heard, self._checked = used, now, now
        return busy

    def _check(self, now: float) -> None:
        actor, self._checked = self._actor, now
        if not self._cluster.reachable([actor.node]):
            raise self._lost(now, "its host cannot be reached")
        if now - self._heard >= self._patience.start:
            raise self._lost(now, "its host does not say why" if actor.pid else "has not started")
        if actor.pid and not self.look:
            where = tasks.on_node(actor.node)
            self.look = tasks.task(tasks.cpu_seconds, scheduling_strategy=where).remote(actor.pid)

    def _lost(self, now: float, reason: str) -> WorkerLostError:
        return WorkerLostError(
            f"{self._actor.name} has not answered for {now - self._heard:.0f} s, and {reason} "
            f"({VARIABLE} sets the limit)."
        )
