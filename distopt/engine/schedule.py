"""What happens around an algorithm's generations, which depends on what is searched."""

import math
from dataclasses import dataclass, field
from typing import Any, Protocol

from distopt.algorithms import Algorithm
from distopt.engine.budget import Budget
from distopt.population.commands import Borrow
from distopt.population.handle import CHAMPION, Population
from distopt.report import Report

LOST_GENERATIONS = 3
"""Generations in a row without a finite loss, after which a search is taken to be lost."""


@dataclass
class Standing:
    """The best loss so far, lower being better, and how long it had stood when last judged."""

    loss: float = math.inf
    generation: int = 0
    judged: int = 0

    def update(self, loss: float, generation: int) -> None:
        self.judged = generation
        if loss < self.loss:
            self.loss, self.generation = loss, generation


class Schedule(Protocol):
    """It holds scalars only. `memory` is a plain dict, and is all that a checkpoint saves of it."""

    maximize: bool
    memory: dict[str, Any]
    standing: Standing

    def before(self, pop: Population, algorithm: Algorithm, report: Report) -> None:
        """Set up a generation, starting the algorithm if it has no rows."""

    def after(self, pop: Population, algorithm: Algorithm, report: Report, budget: Budget) -> None:
        """Act on a generation's end, and add to its report."""

    def finish(self, pop: Population, algorithm: Algorithm, report: Report, budget: Budget) -> None:
        """Settle on the result. A run that a signal stops does not."""

    def restore(self, memory: dict[str, Any]) -> None:
        """Take up a checkpoint's `memory`."""

    def regroup(self, pop: Population, answer: Borrow) -> None:
        """Keep what a population of another size had found, and start afresh from it."""

    def renew(self, pop: Population) -> None:
        """Forget every loss: the data has changed."""


@dataclass
class FunctionSchedule:
    """An objective that never changes: the best point ever scored is the result."""

    width: int
    maximize: bool = False
    memory: dict[str, Any] = field(default_factory=dict)
    standing: Standing = field(default_factory=Standing)

    def before(self, pop: Population, algorithm: Algorithm, report: Report) -> None:
        pop.bounded = True
        pop.step = algorithm.step * algorithm.shrink**pop.progress
        # With no finite loss to go by, a rule would only draw its agents together.
        lost = pop.record == math.inf and pop.generation > LOST_GENERATIONS
        if lost or not pop.ledgers:
            pop.reset(self.width)
            pop.declare(CHAMPION, rows=1)
            pop.record = math.inf
            algorithm.start(pop)

    def after(self, pop: Population, algorithm: Algorithm, report: Report, budget: Budget) -> None:
        self._note(pop, report)

    def finish(self, pop: Population, algorithm: Algorithm, report: Report, budget: Budget) -> None:
        self._note(pop, report)
        if pop.ledgers:
            pop.tell("keep", row=pop.borrow(CHAMPION, 0), loss=pop.record)

    def restore(self, memory: dict[str, Any]) -> None:
        self.memory = memory

    def regroup(self, pop: Population, answer: Borrow) -> None:
        raise ValueError("The population of a function's search keeps its size.")

    def renew(self, pop: Population) -> None:
        pop.expire()

    def _note(self, pop: Population, report: Report) -> None:
        if pop.record is not None and pop.record < self.standing.loss:
            report.validation = {"loss": pop.record}
        self.standing.update(math.inf if pop.record is None else pop.record, report.generation)
