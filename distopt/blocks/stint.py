"""One of several islands in a block search: it runs the stints that the root deals out."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from torch import Tensor

from distopt.algorithms.base import Turn
from distopt.blocks.merge import Change
from distopt.blocks.problem import NetworkProblem, Stint, on_device
from distopt.engine.island import Island
from distopt.errors import InputError
from distopt.models import outputs_of
from distopt.population.rng import subseed
from distopt.report import Report

GLANCE = 16
"""The examples on which an island measures what a merge has gained."""


class Leg(NamedTuple):
    """Some generations of a stint, which one message asks for."""

    stint: Stint
    generation: int
    """The first of them."""
    progress: Sequence[float]
    """`Population.progress` in each."""
    step: float
    opens: bool
    closes: bool
    glances: bool
    """Whether to measure `LegResult.probe`."""
    allowance: int | None
    """The evaluations that it may use."""


@dataclass
class LegResult:
    reports: list[Report] = field(default_factory=list)
    """Each counts its own generation's evaluations."""
    complete: bool = True
    """Whether the allowance lasted."""
    finite_evaluations: int = 0
    probe: float | None = None
    """The loss of the network that the stint started from, on the island's own few examples."""
    turn: Turn | None = None
    answer: Change | None = None


class BlockIsland(Island):
    def run(self, leg: Leg) -> LegResult:
        pop, result = self.pop, LegResult()
        pop.dispatcher.broadcast(NetworkProblem.take_up, leg.stint)
        probe = pop.dispatcher.ask(0, _glance, leg.stint) if leg.glances else None
        pop.evaluations = pop.finite_evaluations = 0
        pop.allowance, pop.step = leg.allowance, leg.step
        for at, progress in enumerate(leg.progress):
            report, before = Report(leg.generation + at), pop.evaluations
            set_up = partial(self._set_up, leg.stint if leg.opens and not at else None)
            result.complete = self.generation(report, progress, set_up)
            report.evaluations -= before
            result.reports.append(report)
        if result.complete and self.algorithm.refiner:
            result.turn = self.algorithm.hand_over(pop)
        if result.complete and leg.closes:
            result.answer = self.answer(leg.stint)
        self.settle()
        result.finite_evaluations = pop.finite_evaluations
        result.probe = probe.value if probe else None
        return result

    def answer(self, stint: Stint) -> Change | None:
        if not self.started:
            return None
        row = self.algorithm.answer(self.pop).on_worker()
        return self.pop.dispatcher.call(_change, stint, row)

    def _set_up(self, opened: Stint | None) -> None:
        if opened:
            self.pop.reset(opened.width)
            self.algorithm.start(self.pop)


# In the workers.


@on_device
def _glance(problem: NetworkProblem, stint: Stint) -> float | None:
    """The base network's loss on a few examples, which are the island's for good."""
    if stint.island not in problem.glances:
        seed = subseed(problem.task.seed, "glance", stint.island)
        problem.glances[stint.island] = problem.train.batch(seed, 0, GLANCE)
    batch = problem.glances[stint.island]
    outputs = outputs_of(problem.replica.module, batch)
    # So few may not suit the user's loss, as when they lack a class. This is only for the logs.
    with (
        suppress(ValueError, ArithmeticError, InputError),
        warnings.catch_warnings(action="ignore"),
    ):
        return float(problem.task.objective(outputs, batch.targets))
    return None


def _change(problem: NetworkProblem, stint: Stint, row: Tensor) -> Change:
    """A row of an island's block, in its layer's basis."""
    plan, basis = problem.task.plans[stint.layer], problem.bases[stint.layer]
    units, chosen = basis.place(plan.layer, plan.shape, problem.task.seed, stint.visit)
    return Change(stint.layer, units, chosen, row.cpu().numpy().reshape(len(units), -1))
