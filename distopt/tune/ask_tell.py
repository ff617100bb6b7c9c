"""`AskTell`: the algorithms for evaluations that happen elsewhere."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from distopt.api.config import check_stored, plain
from distopt.api.minimize import function_job
from distopt.errors import InputError, RunError
from distopt.objectives.function import Box
from distopt.report import Report
from distopt.runs import trees
from distopt.runs.folder import FORMAT, refuse_newer
from distopt.runs.storage import failing
from distopt.tune.stepper import Parts, Stepper

_STATE = ("x", "loss", "evaluations", "generations", "_parts", "_losses", "_points", "_asked")


class AskTell:
    """A search for the lowest loss within `bounds`, in which you do the evaluating.

    `ask` gives points and `tell` takes their losses. The points, and the answer, are those of
    `minimize` with the same settings. Any gradient-free algorithm works, your own too.

    Steps shrink as the budget of `evaluations` or `generations` is spent, so give the one that you
    expect; by default it is 20,000 evaluations. You may go on past it, with the last step size.
    """

    x: Tensor | None = None
    """The best point so far, `[d]` in float64. None until a finite loss has been told."""
    loss: float = math.inf
    """Its loss."""
    evaluations: int = 0
    """The number of losses that have been told."""
    generations: int = 0
    """The generations that have ended. One may take several rounds of `ask` and `tell`."""

    def __init__(
        self,
        bounds: Sequence[tuple[float, float]],
        algorithm: Any = "pso",
        population: int | None = None,
        seed: int = 0,
        evaluations: int | None = None,
        generations: int | None = None,
    ) -> None:
        given = {"population": population, "evaluations": evaluations, "generations": generations}
        # For the checks and defaults of `minimize`. The job's function is never called.
        self._job = function_job(float, bounds, given | {"algorithm": algorithm, "seed": seed})
        self._box, self._budget = Box.of(bounds), self._job.schedule.budget
        self._stepper: Stepper | None = None
        self._parts: Parts | None = None  # the algorithm's state as this generation began
        self._losses: list[float] = []  # all that were told since
        self._used = 0  # how many of those the stepper has
        self._points: Tensor | None = None  # the next ones
        self._asked = False

    @property
    def done(self) -> bool:
        """Whether the budget is spent."""
        return self._budget.fraction(Report(self.generations, self.evaluations)) == 1

    def ask(self) -> Tensor:
        """The next `[n, d]` points, as a float64 tensor; `.numpy()` and `.tolist()` convert it.

        `n` may differ from round to round. Until their losses are told, it gives the same points.
        """
        points = self._advance()
        self._asked = True
        return points.clone()

    def tell(self, losses: Any) -> None:
        """Take a loss for each of the asked points, in their order: a list, array or tensor.

        Lower is better. Give NaN or None for an evaluation that failed: like an infinity, it counts
        as the worst. After an `InputError` nothing has changed, and you can tell again.
        """
        if not self._asked:
            raise InputError("No points await their losses. Call ask() before each tell().")
        points = self._advance()
        values = _read_losses(losses, len(points))
        if (lowest := min(values)) < self.loss:
            self.x, self.loss = points[values.index(lowest)].clone(), lowest
        self.evaluations += len(values)
        self._losses, self._points, self._asked = self._losses + values, None, False
        self._advance()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all that `load` needs to one file, with no pickles. Points may be awaiting losses.

        A kill leaves the old file or the new one. The object can also be pickled or copied.
        """
        job, budget = self._job, self._budget
        settings = {
            "bounds": torch.stack([self._box.low, self._box.high], 1).tolist(),
            "algorithm": plain(job.schedule.algorithm),
            "population": job.request.population,
            "seed": job.seed,
            "evaluations": budget.evaluations,
            "generations": budget.generations,
        }
        state = {name.lstrip("_"): getattr(self, name) for name in _STATE}
        data = trees.dumps({"format": FORMAT, "settings": settings, **state}, "AskTell")
        with failing(RunError, f"Cannot write {path}"):
            with open(partial := f"{path}.partial", "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str], algorithm: Any = None) -> Self:
        """Go on where `save` was called. An `algorithm` of your own may have to be given again."""
        with failing(InputError, f"Cannot load an AskTell from {path}"):
            stored = trees.loads(Path(path).read_bytes())
            refuse_newer(stored["format"], str(path))
            settings, state = stored["settings"], {it: stored[it.lstrip("_")] for it in _STATE}
        if algorithm is None:
            check_stored("algorithm", algorithm := settings["algorithm"], str(Path(path).parent))
        loaded = cls(**settings | {"algorithm": algorithm})
        vars(loaded).update(state)
        return loaded

    def close(self) -> None:
        """End the thread in which the algorithm waits. Dropping the object does so too."""
        if self._stepper:
            self._stepper.close()
        self._stepper = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stepper": None}

    def _advance(self) -> Tensor:
        """Run the algorithm on the told losses, until it asks for points that have none."""
        try:
            rows = self._next_rows()
            room = (self._budget.evaluations or 0) - self.evaluations
            rows = rows[:room] if room > 0 else rows  # a round ends where the budget does
            points = self._box.points(torch.from_numpy(rows))
            known = points if self._points is None else self._points
            if known.shape != points.shape or not torch.allclose(known, points):
                raise RunError(
                    "The algorithm does not give the points that it gave before. To be continued, "
                    "it must be unchanged, draw only from pop.rng and rows, and keep its state in "
                    "slots and pop.state."
                )
        except BaseException:
            self.close()  # the next call starts from `_parts` again
            raise
        self._points = known
        return known

    def _next_rows(self) -> np.ndarray:
        if not self._stepper or self._stepper.pid != os.getpid():  # a fork has no threads
            job, width = self._job, len(self._box.low)
            size, algorithm = job.request.population, job.schedule.algorithm
            self._stepper, self._used = Stepper(algorithm, size, job.seed, width, self._parts), 0
        stepper = self._stepper
        while True:
            unused = self._losses[self._used :]
            if stepper.rows is None:
                stepper.begin(self._budget.fraction(stepper.report))
            elif len(unused) >= len(stepper.rows):
                self._used += len(stepper.rows)
                stepper.tell(unused[: len(stepper.rows)])
            else:
                return stepper.rows[len(unused) :]
            if stepper.rows is None:
                self._parts, self._losses, self._used = stepper.state, [], 0
                self.generations = stepper.report.generation


def _read_losses(losses: Any, count: int) -> list[float]:
    wanted = f"tell needs {count} losses, one for each point that ask gave"
    try:
        values = np.array(_without_tensors(losses), float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{wanted}: {error}") from error
    if losses is None or np.atleast_1d(values).shape not in ((count,), (count, 1)):
        raise InputError(f"{wanted}, not {'None' if losses is None else f'shape {values.shape}'}.")
    return np.where(np.isfinite(values), values, np.inf).ravel().tolist()


def _without_tensors(value: Any) -> Any:
    """NumPy reads none that is on a GPU or needs a gradient."""
    if isinstance(value, list | tuple | Iterator):
        return [_without_tensors(each) for each in value]
    return value.tolist() if isinstance(value, Tensor) else value
