"""When the search hands its answer to the refiner."""

from collections.abc import Callable

from distopt.algorithms.base import Turn
from distopt.blocks.state import SearchState
from distopt.engine.budget import Budget
from distopt.report import Report, signed
from distopt.training.settings import Refiner

LONGEST_TURN = 6
"""As a multiple of the optimiser's usual steps."""


class HandoverRule:
    """The scalars of a `Refiner`, which itself may hold the user's code."""

    def __init__(self, refiner: Refiner, budget: Budget, maximize: bool) -> None:
        self.when, self.patience, self.tolerance = refiner.when, refiner.patience, refiner.tolerance
        self.usual_steps = None if refiner.steps else refiner.recipe().steps
        self.budget, self.maximize = budget, maximize

    def turn(
        self, state: SearchState, report: Report, at_rest: bool, probe: Callable[[bool], float]
    ) -> Turn | None:
        """`probe` gives the loss of the searched network, or with False that of the base."""
        if self.when == "end":
            spent = self.budget.spent(report)
            due = max(spent.get("seconds", 0), spent.get("examples", 0)) >= 0.5
        elif self.when == "stagnation":
            due = at_rest and self._stagnates(state, report.generation, probe)
        else:
            due = report.generation % self.when == 0
        return Turn(self.usual_steps and self.usual_steps * state.turn) if due else None

    def _stagnates(
        self, state: SearchState, generation: int, probe: Callable[[bool], float]
    ) -> bool:
        then, old = state.probe = state.probe or (0, probe(False))
        if generation - then < self.patience:
            return False
        state.probe = generation, probe(True)
        gain = signed(old, self.maximize) - signed(state.probe[1], self.maximize)
        stagnant = not gain > self.tolerance * abs(old)
        futile = stagnant and then and then == state.handed
        state.turn = min(2 * state.turn, LONGEST_TURN) if futile else 1
        return stagnant
