"""How many of a comparison's runs go on at once, and running them so."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack

from distopt.report import Report
from distopt.runtime.placement import Allocation, ResourceRequest, host_bytes
from distopt.runtime.signals import Interrupted, Signals

Task = Callable[[list[Callable[[Report], None]]], None]
"""Makes one run, with these callbacks added."""


class _Cancelled(Exception):
    """Raised in a callback, it makes the run save a checkpoint and end without a result."""


def count_lanes(plan: Allocation, request: ResourceRequest, timed: bool) -> int:
    """How many such runs fit side by side, each with all that it gets alone.

    Timed runs on CPUs go one at a time: even separate cores share caches and memory.
    """
    cores, gpus = plan.total()
    if timed and not gpus:
        return 1
    actors = len(plan.placements)
    memory = actors * (host_bytes(request, actors, gpus > 0) + request.node_bytes)
    room = [sum(node.free_memory for node in plan.nodes) / memory]
    if cores:
        room.append(sum(node.free_cpus for node in plan.nodes) / cores)
    if gpus:
        room.append(sum(node.free_gpus for node in plan.nodes) / gpus)
    return max(1, int(min(room)))


def run_all(tasks: Sequence[Task], lanes: int) -> None:
    """After a signal or an exception, the runs under way are saved and no more begin."""
    if lanes == 1:
        for task in tasks:
            task([])
        return
    # Runs start one at a time, because building a model borrows the global random generators.
    starting, cancelled = threading.Lock(), threading.Event()
    running: set[int] = set()

    def run_one(task: Task) -> None:
        def check_cancelled(_: Report | None) -> None:
            if signals.number or cancelled.is_set():
                raise _Cancelled

        with ExitStack() as start:
            start.enter_context(starting)
            check_cancelled(None)
            running.add(threading.get_ident())
            try:
                task([lambda _: start.close(), check_cancelled])
            finally:
                running.discard(threading.get_ident())

    def await_all(futures: list[Future[None]]) -> None:
        while futures:  # a wait without end could miss a signal that came just before it
            done, pending = wait(futures, 0.25)
            for future in done:
                if not isinstance(future.exception(), _Cancelled):
                    future.result()
            futures = list(pending)

    with Signals() as signals, ThreadPoolExecutor(lanes) as pool:
        try:
            signals.interruptible(await_all, [pool.submit(run_one, task) for task in tasks])
        except Interrupted:
            for thread in list(running):
                _interrupt(thread)
        finally:
            cancelled.set()
    signals.deliver()


def _interrupt(thread: int) -> None:
    """Signals reach only the main thread. Another gets this when its wait for Ray next wakes."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread), ctypes.py_object(KeyboardInterrupt)
    )
