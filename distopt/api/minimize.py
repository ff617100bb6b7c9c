"""`minimize`: the same algorithms on a plain function."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from distopt.api.settings import SearchSettings
from distopt.driver.job import Job
from distopt.driver.loop import Driver
from distopt.driver.signals import Signals
from distopt.engine.coordinator import Search
from distopt.engine.course import FunctionCourse
from distopt.errors import InputError
from distopt.population.crew import Seat
from distopt.problems.function import FunctionProblem
from distopt.runs.folder import RunFolder
from distopt.runs.log import RunLog
from distopt.runs.progress import Progress
from distopt.runtime.placement import Request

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
    history: list[dict[str, Any]] = field(repr=False)


def minimize(
    f: Callable[[Any], Any], bounds: Sequence[tuple[float, float]], **settings: Any
) -> Minimum:
    """Search for the lowest value of `f` within `bounds`, a `(low, high)` for each coordinate.

    `f` maps `[n, d]` float64 points to `[n]` losses, in torch or NumPy. Of `fit`'s settings it
    takes `algorithm`, `population`, the limits, `seed`, `callbacks`, `actors`, `address` and
    `evaluator`. It runs in this process unless `actors` is set, and by default for 20,000
    evaluations.
    """
    job = function_job(f, bounds, settings)
    with RunFolder.temporary() as folder, Signals() as signals, RunLog(folder, {}) as log:
        ending = Driver(job, folder, log, Progress(enabled=False), signals).run()
        history = log.history()
    signals.deliver()
    report = ending.report
    loss = min(line["validation"]["loss"] for line in history if "validation" in line)
    return Minimum(
        ending.outcome,
        loss,
        report.evaluations,
        report.generation,
        ending.stopped_by,
        ending.findings,
        history,
    )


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
    request = Request(
        actors=settings.actors,
        population=size,
        device="cpu",
        useful_cores=size,
        threads=1 if exact or settings.actors else None,
        agent_bytes=8 * len(low) * algorithm.slots,
    )
    search = Search(algorithm, FunctionCourse(len(low)), size, settings.seed, settings.budget())
    problem = partial(_seated, FunctionProblem(f, low, high, one_by_one=exact))
    return Job(search, problem, request, exact, settings.address, settings.callbacks)


def _seated(problem: FunctionProblem, seat: Seat) -> FunctionProblem:
    return copy.copy(problem)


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
    return torch.tensor(box[:, 0]), torch.tensor(box[:, 1])
