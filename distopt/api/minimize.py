"""`minimize`: the same algorithms on a plain function."""

import signal
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from distopt.api.settings import SearchSettings
from distopt.engine.coordinator import Search
from distopt.engine.driver import Driver
from distopt.engine.hooks import Hooks
from distopt.engine.job import Job
from distopt.engine.schedule import FunctionSchedule
from distopt.engine.snapshot import Executor
from distopt.errors import InputError
from distopt.objectives.function import Box, FunctionProblem, Point
from distopt.population.workers import WorkerContext
from distopt.runs.folder import RunFolder
from distopt.runs.history import History
from distopt.runs.log import RunLog
from distopt.runs.progress import Progress
from distopt.runtime.local import check_memory
from distopt.runtime.placement import ResourceRequest
from distopt.runtime.signals import Signals

DEFAULT_EVALUATIONS = 20_000


@dataclass(frozen=True)
class Minimum:
    """The best point that was scored, and its loss."""

    x: torch.Tensor
    loss: float
    evaluations: int
    generations: int
    stopped_by: str
    findings: dict[str, Any]
    _log: History = field(repr=False, compare=False)

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        """A line of figures for each generation."""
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
        ending = Driver(job, folder, log, progress, signals, found).run()
        history = log.history()
    best = found.point if ending.stopped_by == "signal" else ending.outcome
    if signals.number and best:
        progress.notice(f"Stopped. The best loss so far is {best.loss!r}, at {best.x.tolist()}.")
    if signals.number != signal.SIGINT or not best:
        signals.deliver()
    assert best
    report = ending.report
    return Minimum(
        best.x,
        best.loss,
        report.evaluations,
        report.generation,
        ending.stopped_by,
        ending.findings,
        history,
    )


class _BestSoFar(Hooks):
    """Kept in the driver, because actors in the middle of a generation cannot be asked."""

    point: Point | None = None
    begun = False

    def on_progress(self, team: Executor, workers: int) -> None:
        if not self.begun and (warning := team.call_worker(0, "call_problem", "warning")):
            warnings.warn(warning, stacklevel=1)
        self.begun = True
        points = [team.call_worker(at, "call_problem", "outcome") for at in range(workers)]
        self.point = min(filter(None, [self.point, *points]), key=lambda it: it.loss, default=None)

    on_abort = on_progress


def function_job(f: Callable[[Any], Any], bounds: Any, given: dict[str, Any]) -> Job:
    """A checked job for the driver."""
    if not any(given.get(limit) is not None for limit in ("generations", "evaluations", "seconds")):
        given = given | {"evaluations": DEFAULT_EVALUATIONS}  # schedules need an end
    given = {"actors": 0} | given
    settings = SearchSettings(**given)
    algorithm = settings.algorithm.on("function")
    if algorithm.refiner:
        raise InputError(f"{algorithm.title()} trains a network by its gradients. Use it with fit.")
    if not callable(f):
        raise InputError(f"minimize needs a function, not {f!r:.60}.")
    low, high = _edges(bounds)
    size, exact = settings.size(algorithm.populations["function"]), settings.evaluator == "loop"
    request = ResourceRequest(
        actors=settings.actors,
        population=size,
        device="cpu",
        useful_cores=size,
        threads=1 if exact or settings.actors else None,
        agent_bytes=8 * len(low) * algorithm.slots,
    )
    if settings.actors == 0:
        check_memory(request, "cpu")
    search = Search(algorithm, FunctionSchedule(len(low)), size, settings.seed, settings.budget())
    problem = partial(_problem, f, Box(low, high), exact)
    return Job(search, problem, request, exact, settings.address, settings.callbacks)


def _problem(
    f: Callable[[Any], Any], box: Box, exact: bool, seat: WorkerContext
) -> FunctionProblem:
    return FunctionProblem(f, box, one_by_one=exact)


def _edges(bounds: Any) -> tuple[torch.Tensor, torch.Tensor]:
    wanted = (
        "bounds is a list of finite (low, high) pairs with low <= high, one for each coordinate"
    )
    try:
        box = np.array(bounds, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{wanted}: {error}") from error
    shaped = box.ndim == 2 and box.shape[1] == 2 and len(box)
    if not shaped or not np.isfinite(box).all() or (box[:, 0] > box[:, 1]).any():
        raise InputError(f"{wanted}, not {bounds!r:.80}.")
    if (box[:, 0] == box[:, 1]).all():
        raise InputError(
            f"bounds={bounds!r:.80} leaves nothing to search: each pair has low == high. Give a "
            "(low, high) for each coordinate, as list(zip(lows, highs)) does."
        )
    return torch.tensor(box[:, 0]), torch.tensor(box[:, 1])
