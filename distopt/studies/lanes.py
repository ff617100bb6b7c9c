"""How many of a comparison's runs go on at once, and running them so."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack

from distopt.driver.signals import Signals
from distopt.report import Report
from distopt.runtime.placement import Plan, Request, host_bytes

Task = Callable[[list[Callable[[Report], None]]], None]
"""Makes one run, with these callbacks added."""


class _CalledOff(Exception):
    """Raised in a callback, it makes the run save a checkpoint and end without a result."""


def count_lanes(plan: Plan, request: Request, timed: bool) -> int:
    """How many such runs fit side by side, each with all that it gets alone.

    Timed runs on CPUs go one at a time: even separate cores share caches and memory.
    """
    cores, gpus = map(sum, zip(*(plan.taken(node.id) for node in plan.nodes), strict=True))
    if timed and not gpus:
        return 1
    actors = len(plan.seats)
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
    starting, broken = threading.Lock(), threading.Event()

    def attend(task: Task) -> None:
        def watch(_: Report | None) -> None:
            if signals.number or broken.is_set():
                raise _CalledOff

        with ExitStack() as start:
            start.enter_context(starting)
            watch(None)
            task([lambda _: start.close(), watch])

    with Signals() as signals, ThreadPoolExecutor(lanes) as pool:
        try:
            for future in as_completed([pool.submit(attend, task) for task in tasks]):
                if not isinstance(future.exception(), _CalledOff):
                    future.result()
        finally:
            broken.set()
    signals.deliver()
