"""Moving a run's state into a checkpoint and back, one part at a time, and when to."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from distopt.engine.coordinator import Coordinator
from distopt.engine.job import Run
from distopt.population.shard import Shard
from distopt.population.workers import deal

PART = 1 << 24
"""Numbers in one part of a slot's rows."""
PAUSE = 5.0
"""The least seconds between two checkpoints of a run that has had no fault."""
OVERHEAD = 0.03
"""The most of a run's time that checkpoints take."""
SPEED = 2e8
"""Bytes a second that a checkpoint is taken to be written at, until one has been timed."""


def parts(run: Run[Any]) -> Iterator[tuple[str, Any]]:
    """The coordinator's state, the problem's, and then the rows, each under its name."""
    state = run.coordinator.call(Coordinator.state)
    yield "coordinator", state
    yield "problem", run.workers[0].call(Shard.problem_state)
    most = max(1, PART // max(1, state["counters"]["width"]))
    for slot, ledger in state["ledgers"].items():
        for worker, own in zip(run.workers, deal(state["size"], len(run.workers)), strict=True):
            stop = min(own.stop, len(ledger["losses"]))
            for start in range(own.start, stop, most):
                agents = np.arange(start, min(start + most, stop))
                yield f"rows/{start}/{slot}", worker.call(Shard.dump, slot, agents)
    for at in range(len(state["sizes"])) if state.get("within_stint") else ():
        yield f"island/{at}", run.coordinator.call(Coordinator.island_rows, at)


def restore(run: Run[Any], names: list[str], read: Callable[[str], Any]) -> bool:
    """Deal the parts out to any number of workers. Returns whether the islands' sizes differ."""
    state, problem = read("coordinator"), read("problem")
    slots, same = run.coordinator.call(Coordinator.restore, state)
    size = sum(run.coordinator.call(Coordinator.division))
    for rank, worker in enumerate(run.workers):
        worker.call(Shard.restore_problem, {"shared": problem["shared"]} if rank else problem)
    for name in names:
        if name.startswith("rows/") and name.split("/", 2)[2] in slots:
            _, first, slot = name.split("/", 2)
            rows = read(name)
            agents = np.arange(len(rows)) + int(first)
            for worker, own in zip(run.workers, deal(size, len(run.workers)), strict=True):
                mine = (agents >= own.start) & (agents < own.stop)
                if mine.any():
                    worker.call(Shard.load, slot, agents[mine], rows[mine])
        elif name.startswith("island/") and same:
            run.coordinator.call(Coordinator.load_island, int(name.split("/")[1]), read(name))
    return not same


class CheckpointTimer:
    """Its clock runs on through recoveries, so a run with frequent faults still gets ahead."""

    def __init__(self, size: int) -> None:
        self._cost = size / SPEED
        self._since: float | None = None

    def start(self) -> None:
        """Start the clock, unless it is running."""
        self._since = self._since or time.monotonic()

    def due(self, faults: int) -> bool:
        assert self._since
        return time.monotonic() - self._since >= max(PAUSE / (1 + faults), self._cost / OVERHEAD)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Time a checkpoint. One that fails does not count."""
        began = time.monotonic()
        yield
        self._since = time.monotonic()
        self._cost = self._since - began
