"""One of several islands in a block search: it runs the stints that the root deals out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from distopt.algorithms.base import Turn
from distopt.blocks.merge import Change
from distopt.blocks.problem import NetworkProblem, Stint
from distopt.engine.island import Island
from distopt.report import Report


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
        probe = pop.dispatcher.ask(0, NetworkProblem.glance, leg.stint) if leg.glances else None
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
        return self.pop.dispatcher.call(NetworkProblem.change, stint, row)

    def _set_up(self, opened: Stint | None) -> None:
        if opened:
            self.pop.reset(opened.width)
            self.algorithm.start(self.pop)
