"""A run, as the driver is given it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic

from distopt.data import Data
from distopt.engine.coordinator import Coordinator
from distopt.engine.schedule import Schedule
from distopt.population.shard import ProblemT, Shard
from distopt.population.workers import WorkerContext, WorkerGroup
from distopt.report import Report
from distopt.runtime.executor import Executor, Handle
from distopt.runtime.placement import ResourceRequest

Run = Executor[Shard[ProblemT], Coordinator]
"""The workers and the coordinator of a job."""


@dataclass(frozen=True)
class Job(Generic[ProblemT]):
    schedule: Schedule
    make_problem: Callable[[WorkerContext], ProblemT]
    request: ResourceRequest
    seed: int
    exact: bool = False
    """Whether the run must give the same bits on any number of actors."""
    address: str | None = None
    callbacks: Sequence[Callable[[Report], Any]] = ()
    data: Data | None = None
    make_root: Callable[[list[int], int, WorkerGroup], Coordinator] | None = None
    """The coordinator of several islands, from their sizes and the seed."""

    @property
    def make_worker(self) -> Callable[[WorkerContext], Shard[ProblemT]]:
        algorithm = type(self.schedule.algorithm)
        return partial(_make_shard, self.make_problem, self.seed, self.exact, algorithm)

    @property
    def make_coordinator(self) -> Callable[[WorkerGroup], Coordinator]:
        return partial(_make_coordinator, self.schedule, self.make_root, self.request, self.seed)


def _make_coordinator(
    schedule: Schedule,
    make_root: Callable[[list[int], int, WorkerGroup], Coordinator] | None,
    request: ResourceRequest,
    seed: int,
    workers: WorkerGroup,
) -> Coordinator:
    sizes = request.islands.sizes(request.population, workers.size)
    if make_root and len(sizes) > 1:
        return make_root(sizes, seed, workers)
    return Coordinator(schedule, sizes[0], seed, workers)


def _make_shard(
    make_problem: Callable[[WorkerContext], ProblemT],
    seed: int,
    exact: bool,
    algorithm: type,  # pickling it sends its code, whose moves the shard will run
    context: WorkerContext,
) -> Shard[ProblemT]:
    return Shard(make_problem(context), seed, exact)


def problem_of(worker: Handle[Shard[ProblemT]]) -> Handle[ProblemT]:
    """For the driver, whose models and checkpoints do not pass through the coordinator."""
    return Handle(lambda command: worker.call(Shard.call_problem, command), worker.process)


class Hooks(Generic[ProblemT]):
    """What one kind of run adds to the driver's loop. By default each does nothing."""

    def on_restore(self, run: Run[ProblemT]) -> bool:
        """A checkpoint has been taken up. Returns whether its losses no longer hold."""
        return False

    def on_start(self) -> None:
        """The workers are ready, and the run's record is about to change."""

    def on_progress(self, run: Run[ProblemT]) -> None:
        """Some generations have ended."""

    def on_checkpoint(self, run: Run[ProblemT], generation: int) -> Callable[[], None]:
        """A checkpoint has been taken, or the run has settled on its result.

        Returns what is to be written after it, perhaps from another thread.
        """
        return lambda: None

    def on_end(self, run: Run[ProblemT]) -> None:
        """The run is over, after at least one generation."""

    def on_abort(self, run: Run[ProblemT]) -> None:
        """A generation has failed or was abandoned, and the workers can still be called."""
