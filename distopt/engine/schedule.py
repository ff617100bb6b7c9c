"""What happens around an algorithm's generations, which depends on what is searched."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from distopt.algorithms import Algorithm
from distopt.engine.budget import Budget, Meter
from distopt.objectives.function import FunctionProblem
from distopt.population.handle import CHAMPION, Population
from distopt.population.workers import Borrow
from distopt.report import Report

LOST_GENERATIONS = 3
"""Generations in a row without a finite loss, after which a search is taken to be lost."""


class Schedule(ABC):
    """The coordinator calls it before and after each generation. It holds scalars only."""

    def __init__(self, algorithm: Algorithm, budget: Budget, maximize: bool = False) -> None:
        self.algorithm, self.budget, self.maximize = algorithm, budget, maximize
        self.meter = Meter(budget)

    @abstractmethod
    def before(self, pop: Population, report: Report) -> None:
        """Set up a generation, starting the algorithm if it has no rows."""

    @abstractmethod
    def after(self, pop: Population, report: Report) -> None:
        """Act on a generation's end, and add to its report."""

    @abstractmethod
    def finish(self, pop: Population, report: Report) -> None:
        """Settle on the result. A run that a signal stops does not."""

    def save(self) -> dict[str, Any]:
        """What a checkpoint needs beside the meter."""
        return {}

    def restore(self, saved: dict[str, Any]) -> None:  # noqa: B027
        """Take up what `save` gave."""

    def resize(self, pop: Population, answer: Borrow | None, pending: Sequence[Any]) -> None:
        """Start afresh from what other agents had found: an island's answer, or a merge."""
        raise ValueError("This search keeps the size of its population.")

    def forget_losses(self, pop: Population) -> None:
        """The data has changed."""
        pop.expire()


class FunctionSchedule(Schedule):
    """An objective that never changes: the best point ever scored is the result."""

    def __init__(
        self, width: int, algorithm: Algorithm, budget: Budget, maximize: bool = False
    ) -> None:
        super().__init__(algorithm, budget, maximize)
        self.width = width

    def before(self, pop: Population, report: Report) -> None:
        pop.bounded = True
        pop.step = self.algorithm.step * self.algorithm.shrink**pop.progress
        # With no finite loss to go by, a rule would only draw its agents together.
        lost = pop.record == math.inf and pop.generation > LOST_GENERATIONS
        if lost or not pop.ledgers:
            pop.reset(self.width)
            pop.declare(CHAMPION, rows=1)
            pop.record = math.inf
            self.algorithm.start(pop)

    def after(self, pop: Population, report: Report) -> None:
        record = math.inf if pop.record is None else pop.record
        if record < self.meter.best.loss:
            report.validation = {"loss": record}
        self.meter.best.update(record, report.generation)

    def finish(self, pop: Population, report: Report) -> None:
        self.after(pop, report)
        if pop.record is not None:
            champion = pop.borrow(CHAMPION, 0).on_worker()
            pop.dispatcher.broadcast(FunctionProblem.keep, champion, pop.record)
