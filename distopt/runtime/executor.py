"""The actors of one run, as the driver sees them."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import ray
from ray.exceptions import GetTimeoutError, RayError

from distopt.errors import DistoptError
from distopt.population.workers import Worker, WorkerContext, WorkerGroup
from distopt.runtime.actors import start_actor
from distopt.runtime.cluster import Cluster
from distopt.runtime.faults import GpuLostError, ResourcesTakenError, WorkerLostError
from distopt.runtime.heartbeats import Actor, HeartbeatMonitor
from distopt.runtime.local import Pids, Process
from distopt.runtime.placement import Allocation
from distopt.runtime.reservation import Reservation
from distopt.runtime.serving import decode, fault
from distopt.runtime.shipping import Shipper, user_paths
from distopt.runtime.tasks import on_node
from distopt.runtime.timeouts import VARIABLE, Timeouts

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class RayExecutor:
    """One actor for each seat of a plan, and one for the coordinator.

    Starting it and every call raise `WorkerLostError` after a fault, and
    a RunError for any other exception in the actors. If the team spans hosts, the last two say on
    which.
    """

    def __init__(
        self,
        cluster: Cluster,
        plan: Allocation,
        cargo: Any,
        make_worker: Callable[[Any, WorkerContext], Worker],
        make_coordinator: Callable[[WorkerGroup], Any],
    ) -> None:
        self._cluster, self._plan = cluster, plan
        self._patience = Timeouts()
        self._shipper = Shipper()
        self._actors: list[Actor] = []  # The workers, then the coordinator.
        self._spread = any(seat.node != cluster.driver_node for seat in plan.placements)
        self._reservation, self._closed = Reservation(plan.placements), False
        try:
            self._start(functools.partial(make_worker, cargo), make_coordinator)
        except BaseException:
            self.close()
            raise

    def call(self, method: str, *args: Any) -> Any:
        """Call a method of the coordinator. Returns once the workers have done all it ordered."""
        return self._call(self._actors[-1], method, args)

    def call_worker(self, index: int, method: str, *args: Any) -> Any:
        """Call a method of one worker, past the coordinator."""
        return self._call(self._actors[:-1][index], method, args)

    def close(self) -> None:
        """End the actors and give their resources back."""

        def stop() -> None:
            for actor in reversed(self._actors):
                ray.kill(actor.handle)
            self._reservation.cancel()

        if not self._closed:
            self._closed = True
            self._cluster.release(self._plan, stop, held=bool(self._actors))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, make_worker: Callable[..., Any], make_coordinator: Callable[..., Any]) -> None:
        placements, reservation, here = (
            self._plan.placements,
            self._reservation,
            self._cluster.driver_node,
        )
        if not reservation.granted():
            raise ResourcesTakenError(
                "Another job has taken the cores or GPUs that were free a moment ago."
            )
        for seat in placements:
            name = f"Actor {seat.rank} on {seat.host}"
            self._actors.append(Actor(reservation.start_actor(seat), seat.node, name))
        self._actors.append(Actor(start_actor(on_node(here)), here, "The coordinator"))
        *workers, coordinator = [actor.handle for actor in self._actors]
        locating = [actor.handle.locate.remote() for actor in self._actors]
        for_workers, for_coordinator = self._pack(make_worker), self._pack(make_coordinator)
        sources = ray.put(self._shipper.take_sources())
        paths = user_paths()
        folder = os.getcwd() if self._cluster.private else None

        def boot(actor: Any, threads: int, gpu: str) -> Any:
            variables = dict.fromkeys(THREAD_VARIABLES, str(threads))
            if gpu or self._plan.hide_gpus:  # Ray shows all to an actor that has none
                variables["CUDA_VISIBLE_DEVICES"] = gpu
            variables["RAY_IGNORE_UNHANDLED_ERRORS"] = "1"
            if self._cluster.private:
                variables["HOME"] = str(Path.home())
            return actor.boot.remote(sources, variables, paths, folder)

        booting, steps = [boot(coordinator, 1, "")], [coordinator.load.remote(for_coordinator)]
        for seat, worker in zip(placements, workers, strict=True):
            gpu = ""
            if seat.gpu is not None:
                [(_, _, gpus)] = self._wait([locating[reservation.holder(seat).rank]])
                gpu = str(gpus[0])
            booting.append(boot(worker, seat.threads, gpu))
            steps += worker.load.remote(for_workers), worker.seat.remote(self._shipper.dumps(seat))
        processes = [Process(host, pid) for host, pid, _ in self._wait(locating)]
        self.pids = Pids(processes[:-1], processes[-1])
        for actor, process in zip(self._actors, processes, strict=True):
            actor.pid = process.pid
        self._wait(booting)
        for reply in self._wait(steps):
            self._decode(reply)
        self._decode(self._wait([coordinator.lead.remote(workers, self._spread)])[0])

    def _pack(self, value: Any) -> Any:
        """Put a value in the object store, where a node's actors share its arrays, read-only."""
        buffers: list[Any] = []
        pickled = self._shipper.dumps(value, buffers.append)
        return ray.put((pickled, [np.frombuffer(each.raw(), np.uint8) for each in buffers]))

    def _call(self, actor: Actor, method: str, args: Sequence[Any]) -> Any:
        message = self._shipper.dumps((method, args))
        if sources := self._shipper.take_sources():
            self._wait([each.handle.learn.remote(sources) for each in self._actors])
        return self._decode(self._wait([actor.handle.call.remote(message)])[0])

    def _decode(self, reply: bytes) -> Any:
        try:
            return decode(reply)
        except GpuLostError as lost:
            self._cluster.gpus.blame(lost.node, lost.gpu)
            raise
        except DistoptError as error:
            if self._spread and not isinstance(error, WorkerLostError):
                error.args = (f"On {vars(error)['host']}: {error}",)
            raise

    def _wait(self, refs: list[Any]) -> list[Any]:
        """Get results, and watch over every actor for as long as they take."""
        tick = self._patience.tick
        # Time is counted in ticks, so that a suspended driver does not blame the actors.
        waited = idle = 0.0
        heartbeats = HeartbeatMonitor(self._cluster, self._actors, self._patience)
        try:
            while True:
                try:
                    values = ray.get(refs, timeout=tick)
                except GetTimeoutError:
                    waited += tick
                else:
                    self._patience.note(waited)
                    return values
                idle = 0 if heartbeats.computing(waited) else idle + tick
                if self._patience.overdue(waited, idle):
                    raise WorkerLostError(
                        f"A call has not ended after {waited:.0f} s and is taken for hung. "
                        f"If it is only slow, raise {VARIABLE}."
                    )
        except RayError as error:
            raise fault(error) from None
