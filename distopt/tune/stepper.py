"""Ask and tell for any algorithm, on the coordinator that runs it everywhere else.

An algorithm calls `Population.score` and waits for the losses. So each generation runs in a thread,
which hands its rows to the caller and sleeps until it is told. The two never run at once.
"""

import copy
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distopt.algorithms import Algorithm
from distopt.engine import snapshot
from distopt.engine.budget import Budget
from distopt.engine.coordinator import Coordinator, StepResult
from distopt.engine.job import Run
from distopt.engine.schedule import FunctionSchedule
from distopt.population.handle import BudgetSpent
from distopt.population.shard import Shard
from distopt.population.workers import WorkerContext
from distopt.report import Report
from distopt.runtime.local import LocalExecutor

Parts = dict[str, Any]
"""The parts of a checkpoint, by name."""


class Stepper:
    """`begin` a generation, and `tell` the losses of `rows` until there are none.

    Rows are `width` search coordinates, from -1 to 1. `guide` may change them in place before they
    are asked for. The budget is the caller's to keep.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        population: int,
        seed: int,
        width: int,
        state: Parts | None = None,
        maximize: bool = False,
        guide: Callable[[np.ndarray], None] | None = None,
    ) -> None:
        self._channel, self.pid = _Channel(), os.getpid()
        schedule = FunctionSchedule(width, algorithm, Budget(), maximize)
        self._run: Run[_Channel] = LocalExecutor(
            [WorkerContext(threads=torch.get_num_threads())],
            lambda _: Shard(self._channel, seed, exact=False, guide=guide),
            partial(Coordinator, schedule, population, seed),
        )
        if state:
            snapshot.restore(self._run, list(state), copy.deepcopy(state).__getitem__)
        self.state = state
        """As it was after the last whole generation. Another `Stepper` can go on from it."""
        self.report = self._run.coordinator.call(Coordinator.last_report)
        """Of the last generation that has ended."""
        self.rows: np.ndarray | None = None
        """`[n, width]`: what the algorithm asks for. None between generations."""
        self.close = weakref.finalize(self, self._channel.close)
        """End the thread, for good. Dropping this object does so too."""
        self.close.atexit = False

    def begin(self, progress: float, restart: bool = False) -> None:
        """`progress`, from 0 to 1, sets the step sizes. `restart` scatters the agents anew."""
        self._channel.start(partial(_generation, self._run, progress, restart))
        self._wait()

    def tell(self, losses: Sequence[float] | None) -> None:
        """Lower is better. None cuts the generation short, after which no other may begin."""
        self._channel.replies.put(losses)
        self._wait()

    def _wait(self) -> None:
        self.rows = None
        match self._channel.requests.get():
            case BaseException() as error:
                raise error
            case (report, state):
                self.report, self.state = report, state or self.state
            case rows:
                self.rows = rows


def _generation(run: Run[Any], progress: float, restart: bool) -> tuple[Report, Parts | None]:
    step = run.coordinator.call(_advance, progress, restart)
    return step.reports[0], None if step.partial else copy.deepcopy(dict(snapshot.parts(run)))


def _advance(coordinator: Coordinator, progress: float, restart: bool) -> StepResult:
    coordinator.meter.last.progress = progress
    if restart:
        coordinator.pop.reset(coordinator.pop.width)
    return coordinator.advance(0)


class _Channel:
    """A `Problem` whose losses come from another thread."""

    device = torch.device("cpu")
    dtype = torch.float64
    bounded = True

    def __init__(self) -> None:
        self.requests: SimpleQueue[Any] = SimpleQueue()
        """Rows to score, and at last what the thread has returned or raised."""
        self.replies: SimpleQueue[Sequence[float] | None] = SimpleQueue()
        self._thread = threading.Thread()

    def start(self, work: Callable[[], Any]) -> None:
        def serve() -> None:
            try:
                self.requests.put(work())
            except BaseException as error:
                self.requests.put(error)

        self._thread = threading.Thread(target=serve, name="distopt-algorithm", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self.replies.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(1)  # a process that exits while a thread is in torch may abort

    def score(self, rows: Tensor) -> Tensor:
        self.requests.put(rows.numpy().copy())
        if (losses := self.replies.get()) is None:
            self.replies.put(None)  # for an algorithm that catches this, and scores again
            raise BudgetSpent
        return torch.tensor(losses, dtype=self.dtype)

    def state(self) -> dict[str, Any]:
        return {"shared": None}

    def restore(self, state: dict[str, Any]) -> None:
        """It keeps nothing."""
