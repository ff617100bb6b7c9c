"""The actors of one run, as the driver sees them."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import ray
from ray.exceptions import GetTimeoutError, RayError

from distopt.population.crew import Crew, Seat, Worker
from distopt.runtime.cluster import Cluster
from distopt.runtime.faults import GpuLost, Lost
from distopt.runtime.local import Pids, Process
from distopt.runtime.member import decode, fault
from distopt.runtime.patience import VARIABLE, Patience
from distopt.runtime.placement import Plan
from distopt.runtime.shell import start_actor
from distopt.runtime.shipping import Shipper, user_paths

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")

BUSY_SHARE = 0.1
"""An actor that uses this much of a core is computing. An idle one uses about 0.01."""


class Team:
    """One actor for each seat of a plan, and one for the coordinator.

    Starting it and every call raise `Lost` after a fault, a DistoptError as it was raised, and
    a RunError for any other exception in the actors.
    """

    def __init__(
        self,
        cluster: Cluster,
        plan: Plan,
        cargo: Any,
        make_worker: Callable[[Any, Seat], Worker],
        make_coordinator: Callable[[Crew], Any],
    ) -> None:
        self._cluster, self._plan = cluster, plan
        self._patience = Patience()
        self._shipper = Shipper()
        self._actors: list[Any] = []  # The workers, then the coordinator.
        self._nodes: list[str] = []
        self._starting = True
        try:
            self._start(functools.partial(make_worker, cargo), make_coordinator)
        except BaseException:
            self.close()
            raise
        self._starting = False

    def call(self, method: str, *args: Any) -> Any:
        """Call a method of the coordinator. Returns once the workers have done all it ordered."""
        return self._call(self._actors[-1], method, args)

    def call_worker(self, index: int, method: str, *args: Any) -> Any:
        """Call a method of one worker, past the coordinator."""
        return self._call(self._actors[:-1][index], method, args)

    def close(self) -> None:
        """End the actors and give their resources back."""
        actors, self._actors = self._actors, []

        def stop() -> None:
            for actor in reversed(actors):
                ray.kill(actor)

        if actors:
            self._cluster.release(self._plan, stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, make_worker: Callable[..., Any], make_coordinator: Callable[..., Any]) -> None:
        seats = self._plan.seats
        # Ray packs fractions onto one GPU after another. So the first seat on each GPU reserves
        # all of it, and the others are told which one it got.
        holders = {(seat.node, seat.gpu): seat.index for seat in reversed(seats)}
        for seat in seats:
            holds = seat.gpu is not None and holders[seat.node, seat.gpu] == seat.index
            self._add_actor(seat.node, seat.cpus, int(holds))
        self._add_actor(self._cluster.driver_node, 0, 0)
        *workers, coordinator = self._actors
        locating = [actor.locate.remote() for actor in self._actors]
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
        for seat, worker in zip(seats, workers, strict=True):
            gpu = ""
            if seat.gpu is not None:
                [(_, _, gpus)] = self._wait([locating[holders[seat.node, seat.gpu]]])
                gpu = str(gpus[0])
            booting.append(boot(worker, seat.threads, gpu))
            steps += worker.load.remote(for_workers), worker.seat.remote(self._shipper.dumps(seat))
        processes = [Process(host, pid) for host, pid, _ in self._wait(locating)]
        self.pids = Pids(processes[:-1], processes[-1])
        self._wait(booting)
        for reply in self._wait(steps):
            self._decode(reply)
        self._decode(self._wait([coordinator.lead.remote(workers, len(set(self._nodes)) > 1)])[0])

    def _add_actor(self, node: str, cpus: float, gpus: int) -> None:
        self._actors.append(start_actor(node, cpus, gpus))
        self._nodes.append(node)

    def _pack(self, value: Any) -> Any:
        """Put a value in the object store, where a node's actors share its arrays, read-only."""
        buffers: list[Any] = []
        pickled = self._shipper.dumps(value, buffers.append)
        return ray.put((pickled, [np.frombuffer(each.raw(), np.uint8) for each in buffers]))

    def _call(self, actor: Any, method: str, args: Sequence[Any]) -> Any:
        message = self._shipper.dumps((method, args))
        if sources := self._shipper.take_sources():
            self._wait([each.learn.remote(sources) for each in self._actors])
        return self._decode(self._wait([actor.call.remote(message)])[0])

    def _decode(self, reply: bytes) -> Any:
        try:
            return decode(reply)
        except GpuLost as lost:
            self._cluster.gpus.blame(lost.node, lost.gpu)
            raise

    def _wait(self, refs: list[Any]) -> list[Any]:
        """Get results, and watch over every actor for as long as they take."""
        tick = self._patience.tick
        # Time is counted in ticks, so that a suspended driver does not blame the actors.
        waited = idle = 0.0
        pings: dict[int, tuple[Any, float]] = {}
        used: dict[int, float] = {}
        try:
            while True:
                try:
                    values = ray.get(refs, timeout=tick)
                except GetTimeoutError:
                    waited += tick
                else:
                    self._patience.note(waited)
                    return values
                idle = 0 if self._ping(pings, used, waited) else idle + tick
                if self._patience.overdue(waited, idle):
                    raise Lost(
                        f"A call has not ended after {waited:.0f} s and is taken for hung. "
                        f"If it is only slow, raise {VARIABLE}."
                    )
        except RayError as error:
            raise fault(error) from None

    def _ping(
        self, pings: dict[int, tuple[Any, float]], used: dict[int, float], now: float
    ) -> bool:
        """Read the pings that are answered and send new ones. True if an actor is computing."""
        out = [ref for ref, _ in pings.values()]
        answered = set(ray.wait(out, num_returns=len(out), timeout=0)[0]) if out else set()
        busy = False
        for index, actor in enumerate(self._actors):
            if index in pings:
                ref, sent = pings[index]
                if ref not in answered:
                    self._check_silence(index, now - sent)
                    continue
                seconds = ray.get(ref)
                busy |= seconds - used.get(index, seconds) > BUSY_SHARE * (now - sent)
                used[index] = seconds
            pings[index] = actor.pulse.remote(), now
        return busy

    def _check_silence(self, index: int, seconds: float) -> None:
        if seconds < self._patience.silence:
            return
        node = self._nodes[index]
        if self._starting and seconds < self._patience.start and self._cluster.reachable([node]):
            return
        seats = self._plan.seats
        who = f"Actor {index} on {seats[index].host}" if index < len(seats) else "The coordinator"
        raise Lost(f"{who} has not answered for {seconds:.0f} s (the limit is {VARIABLE}).")
