"""`minimize`: the same algorithms on a plain function."""

import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch

from distopt.api.settings import SearchSettings
from distopt.engine.driver import Driver
from distopt.engine.job import Hooks, Job, Run, problem_of
from distopt.engine.schedule import FunctionSchedule
from distopt.errors import InputError
from distopt.objectives.function import Box, FunctionProblem, Point
from distopt.runs.folder import RunFolder
from distopt.runs.log import History, RunLog
from distopt.runs.progress import Progress
from distopt.runtime.local import check_memory
from distopt.runtime.placement import ResourceRequest
from distopt.runtime.signals import Signals
from distopt.training.optimizers import NODE_ES

DEFAULT_EVALUATIONS = 20_000


@dataclass(frozen=True)
class Minimum:
    """The best point that was scored, and its loss."""

    x: torch.Tensor
    """`[d]`, in float64."""
    loss: float
    evaluations: int
    generations: int
    stopped_by: str
    """A limit's name, `callback` or `signal`."""
    findings: dict[str, Any]
    _log: History = field(repr=False, compare=False)

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        """A line of metrics for each generation."""
        return list(self._log)


def minimize(
    f: Callable[[Any], Any], bounds: Sequence[tuple[float, float]], **settings: Any
) -> Minimum:
    """Search for the lowest value of `f` within `bounds`, a `(low, high)` for each coordinate.

    `f` maps `[n, d]` float64 points to `[n]` losses, or one point to its loss, in torch or NumPy.
    Of `fit`'s settings it takes `algorithm`, `population`, the limits, `seed`, `callbacks`,
    `actors`, `address` and `evaluator`. It runs in this process unless `actors` is set, and by
    default for 20,000 evaluations. Ctrl-C ends it early, with the best point so far.
    """
    job = function_job(f, bounds, settings)
    progress, found = Progress(enabled=False), _BestSoFar()
    with RunFolder.temporary() as folder, Signals() as signals, RunLog(folder, {}) as log:
        driver = Driver(job, folder, log, progress, signals, found)
        stopped_by, history = driver.run(), log.history()
    best = found.point if stopped_by == "signal" else found.final
    if signals.number and best:
        progress.notice(f"Stopped. The best loss so far is {best.loss!r}, at {best.x.tolist()}.")
    if signals.number != signal.SIGINT or not best:
        signals.deliver()
    assert best
    counts = driver.last.evaluations, driver.last.generation
    return Minimum(best.x, best.loss, *counts, stopped_by, driver.findings, history)


class _BestSoFar(Hooks[FunctionProblem]):
    """Kept in the driver, because actors in the middle of a generation cannot be asked."""

    point: Point | None = None
    final: Point | None = None

    def on_progress(self, run: Run[FunctionProblem]) -> None:
        points = [problem_of(worker).call(FunctionProblem.best_point) for worker in run.workers]
        self.point = min(filter(None, [self.point, *points]), key=lambda it: it.loss, default=None)

    on_abort = on_progress

    def on_end(self, run: Run[FunctionProblem]) -> None:
        self.final = problem_of(run.workers[0]).call(FunctionProblem.best_point)


def function_job(
    f: Callable[[Any], Any], bounds: Any, given: dict[str, Any]
) -> Job[FunctionProblem]:
    """A checked job for the driver."""
    if not any(given.get(limit) is not None for limit in ("generations", "evaluations", "seconds")):
        given = given | {"evaluations": DEFAULT_EVALUATIONS}  # schedules need an end
    given = {"actors": 0} | given
    settings = SearchSettings(**given)
    algorithm = settings.algorithm.on("function")
    if algorithm.refiner:
        how = "layers' outputs" if algorithm.refiner == NODE_ES else "gradients"
        raise InputError(f"{algorithm.title()} trains a network by its {how}. Use it with fit.")
    if not callable(f):
        raise InputError(f"minimize needs a function, not {f!r:.60}.")
    box = Box.of(bounds)
    size, exact = settings.size(algorithm.populations["function"]), settings.evaluator == "loop"
    request = ResourceRequest(
        actors=settings.actors,
        population=size,
        device="cpu",
        useful_cores=size,
        threads=1 if exact or settings.actors else None,
        agent_bytes=8 * len(box.low) * algorithm.slots,
    )
    if settings.actors == 0:
        check_memory(request, "cpu")
    schedule = FunctionSchedule(len(box.low), algorithm, settings.budget())
    problem = partial(FunctionProblem, f, box, exact)
    return Job(
        schedule, problem, request, settings.seed, exact, settings.address, settings.callbacks
    )
