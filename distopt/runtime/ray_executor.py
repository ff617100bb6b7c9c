"""The actors of one run, as the driver sees them."""

import os
import threading
import time
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic

import numpy as np
import ray
from ray.actor import ActorProxy
from ray.exceptions import GetTimeoutError, RayError

from distopt import devices
from distopt.errors import DistoptError
from distopt.population.workers import Command, WorkerContext, WorkerGroup
from distopt.runtime import heartbeats
from distopt.runtime.actors import A, AgentActor, CoordinatorActor, Sources, start_actor
from distopt.runtime.cluster import Cluster
from distopt.runtime.executor import (
    C,
    Executor,
    GpuLostError,
    Handle,
    Process,
    ResourcesTakenError,
    W,
    WorkerLostError,
)
from distopt.runtime.heartbeats import VARIABLE, Timeouts
from distopt.runtime.messages import decode, from_ray
from distopt.runtime.output import Echo
from distopt.runtime.placement import Allocation, WorkerPlacement
from distopt.runtime.reservation import Reservation
from distopt.runtime.shipping import Shipper, user_paths
from distopt.runtime.tasks import on_node

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
CLEAR_SECONDS = 0.5
"""An actor that takes longer to drop its object is busy or hung, and is ended."""


@dataclass(eq=False)
class _Started(Generic[A]):
    handle: ActorProxy[A]
    variables: dict[str, str | None]
    role: tuple[Any, ...] | None
    """What its process is for life, if it may serve later executors."""
    sources: Sources = field(default_factory=dict)


_idle: weakref.WeakKeyDictionary[Cluster, list[_Started[Any]]] = weakref.WeakKeyDictionary()
"""A private cluster's actors without a GPU, between executors. A new one takes seconds to start."""
_idle_lock = threading.Lock()


class RayExecutor(Executor[W, C]):
    """An `AgentActor` for each placement of an allocation, and for several a `CoordinatorActor`.

    Starting it raises what `Handle.call` does. If it spans hosts, an error says on which.
    """

    def __init__(
        self,
        cluster: Cluster,
        allocation: Allocation,
        make_worker: Callable[[WorkerContext], W],
        make_coordinator: Callable[[WorkerGroup], C] | None = None,
    ) -> None:
        self._cluster, self._allocation, placements = cluster, allocation, allocation.placements
        self._timeouts, self._shipper, self._echo = Timeouts(), Shipper(), Echo()
        self._actors: list[_Started[Any]] = []  # the workers, then the coordinator
        self._watched: list[heartbeats.Actor] = []
        self._spread = any(it.node != cluster.driver_node for it in placements)
        self._trains = make_coordinator is not None
        self._reservation, self._closed = Reservation(placements), False
        try:
            self._start(make_worker, make_coordinator)
        except BaseException as error:
            self.close(keep=isinstance(error, DistoptError))  # a signal does not wait for them
            raise

    def close(self, keep: bool = True) -> None:
        def stop() -> None:
            ending = self._actors
            try:
                ending = self._retire() if keep else ending
            finally:
                for actor in reversed(ending):
                    ray.kill(actor.handle)
                self._reservation.cancel()

        if not self._closed:
            self._closed = True
            self._cluster.release(self._allocation, stop, held=bool(self._actors))

    def _retire(self) -> list[_Started[Any]]:
        """Keep the actors that are sound and free for a later executor. Returns the others."""
        cleared = {it.handle.clear.remote(): it for it in self._actors if it.role}
        kept = []
        end = time.monotonic() + CLEAR_SECONDS
        for ref, actor in cleared.items():
            with suppress(RayError):
                ray.get(ref, timeout=max(0, end - time.monotonic()))
                kept.append(actor)
        with _idle_lock:
            idle, most = _idle.get(self._cluster, []) + kept, 2 * devices.cores() + 4
            _idle[self._cluster] = idle[-most:]
        return [it for it in self._actors if it not in kept] + idle[:-most]

    def _start(self, make_worker: Callable[..., W], make_coordinator: Any) -> None:
        placements, reservation = self._allocation.placements, self._reservation
        if not reservation.granted():
            raise ResourcesTakenError(
                "Another job has taken the cores or GPUs that were free a moment ago."
            )
        for_workers, for_coordinator = self._pack(make_worker), self._pack(make_coordinator)
        sources = self._shipper.take_sources()
        agents = [self._add(AgentActor, it, sources) for it in placements]
        apart = make_coordinator and len(agents) > 1
        if apart:
            here = WorkerPlacement(node=self._cluster.driver_node)
            coordinator = self._add(CoordinatorActor, here, sources)
        located = self._wait([actor.handle.locate.remote() for actor in self._actors])
        for actor, placement in zip(agents, placements, strict=True):
            if placement.gpu is not None:
                [gpu] = located[reservation.holder(placement).rank][2]
                actor.variables["CUDA_VISIBLE_DEVICES"] = str(gpu)
        handles: list[Handle[Any]] = []
        for actor, watched, (host, pid, _) in zip(
            self._actors, self._watched, located, strict=True
        ):
            watched.pid = pid
            handles.append(Handle(partial(self._call, actor.handle.call), Process(host, pid)))
        self.workers, self.coordinator = handles[: len(agents)], handles[-1]

        shared, folder = ray.put(sources), os.getcwd() if self._cluster.private else "."
        booting = [
            it.handle.boot.remote(shared, it.variables, user_paths(), folder) for it in self._actors
        ]
        group, run_id = [agent.handle for agent in agents], uuid.uuid4().hex
        starting = [
            handle.start.remote(run_id, for_workers, self._shipper.dumps(placement))
            for handle, placement in zip(group, placements, strict=True)
        ]
        if apart:
            places = [(it.node, it.gpu) for it in placements]
            starting.append(
                coordinator.handle.start.remote(
                    run_id, for_coordinator, group, places, self._spread
                )
            )
        elif make_coordinator:
            starting.append(group[0].start_coordinator.remote(for_coordinator))
            leading = partial(self._call, group[0].call_coordinator)
            self.coordinator = Handle(leading, handles[0].process)
        self._wait(booting)
        self._decode(self._wait(starting))

    def _add(self, kind: type[A], placement: WorkerPlacement, sources: Sources) -> _Started[A]:
        """Start an actor, or take an idle one that has been given nothing else than this would."""
        variables: dict[str, str | None] = dict.fromkeys(THREAD_VARIABLES, str(placement.threads))
        variables |= self._cluster.actor_variables | {"RAY_IGNORE_UNHANDLED_ERRORS": "1"}
        if self._allocation.hide_gpus:  # Ray shows all to an actor that has none
            variables["CUDA_VISIBLE_DEVICES"] = ""

        # Trials fork from their actor, which autograd refuses once that has trained.
        role = kind, self._trains, self._allocation.hide_gpus
        lasting = self._cluster.private and placement.gpu is None

        def suits(it: _Started[Any]) -> bool:
            same_code = all(sources.get(name, old) == old for name, old in it.sources.items())
            return same_code and it.role == role

        with _idle_lock:
            idle = _idle.get(self._cluster, []) if lasting else []
            if actor := next(filter(suits, reversed(idle)), None):
                idle.remove(actor)
                actor.variables = variables
        if actor is None:
            handle: Any
            if kind is AgentActor and not lasting:
                handle = self._reservation.start_actor(placement)
            else:  # beside the reservation, which would end it
                handle = start_actor(on_node(placement.node), kind=kind)
            actor = _Started(handle, variables, role if lasting else None)
        actor.sources |= sources
        self._actors.append(actor)
        agent = kind is AgentActor
        name = f"Actor {placement.rank} on {placement.host}" if agent else "The coordinator"
        self._watched.append(heartbeats.Actor(actor.handle, placement.node, name))
        return actor

    def _pack(self, value: Any) -> Any:
        """Put a value in the object store, where a node's actors share its arrays, read-only."""
        buffers: list[Any] = []
        pickled = self._shipper.dumps(value, buffers.append)
        return ray.put((pickled, [np.frombuffer(each.raw(), np.uint8) for each in buffers]))

    def _call(self, method: Any, command: Command) -> Any:
        message = self._shipper.dumps(command)
        if sources := self._shipper.take_sources():
            for each in self._actors:  # it is not known what they had imported under these names
                each.role = None
            self._wait([each.handle.add_sources.remote(sources) for each in self._actors])
        return self._decode(self._wait([method.remote(message)]))[0]

    def _decode(self, replies: list[bytes]) -> list[Any]:
        try:
            return decode(replies, self._echo)
        except GpuLostError as lost:
            self._cluster.gpus.blame(lost.node, lost.gpu)
            raise
        except DistoptError as error:
            if self._spread and not isinstance(error, WorkerLostError):
                error.args = (f"On {vars(error)['host']}: {error}",)
            raise

    def _wait(self, refs: list[Any]) -> list[Any]:
        """Get results, and watch over every actor for as long as they take."""
        tick = self._timeouts.tick
        # Time is counted in ticks, so that a suspended driver does not blame the actors.
        waited = idle = 0.0
        reachable = self._cluster.reachable
        monitors = [heartbeats.Heartbeat(reachable, it, self._timeouts) for it in self._watched]
        try:
            while True:
                try:
                    values = ray.get(refs, timeout=tick)
                except GetTimeoutError:
                    waited += tick
                else:
                    self._timeouts.note(waited)
                    return values
                idle = 0 if sum(it.computing(waited) for it in monitors) else idle + tick
                if self._timeouts.overdue(waited, idle):
                    raise WorkerLostError(
                        f"A call has not ended after {waited:.0f} s and is taken for hung. "
                        f"If it is only slow, raise {VARIABLE}."
                    )
        except RayError as error:
            raise from_ray(error) from None
