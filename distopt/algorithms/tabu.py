"""Tabu search."""

import numpy as np
from pydantic import Field

from distopt.algorithms.operators import Led, around, forget_places, remember_places, revisits
from distopt.population.handle import Population


class Tabu(Led):
    """Tabu search: go to the best neighbour outside balls around recent places, even if worse.

    The agents are one walker's neighbours. Taking the best intensifies; the tabu list explores.
    """

    name = "tabu"
    paper = "Glover 1989, Tabu search, part I"
    slots = 1
    tuned = {"whole": {"blend": 0.25}, "blocks": {"stint": 2, "step": 0.3, "inherit": 0.7}}

    memory: int = Field(10, ge=1, le=1024)
    """How many of the walker's last places are tabu."""
    ball: float = Field(0.5, gt=0, le=1)
    """The radius of a tabu place, as a multiple of the step size."""

    def start(self, pop: Population) -> None:
        super().start(pop)
        pop.declare("walker", rows=1)
        pop.copy("leader", "walker")
        forget_places(pop, 1, self.memory)

    def advance(self, pop: Population) -> None:
        here = pop.sketch_later("walker", None)
        pop.move("x", around, centre=pop.borrow("walker", 0))
        neighbours = pop.sketch_later("x", None)
        records, losses = self.crown(pop), pop.score("x")
        remember_places(pop, np.ones(1, bool), here())
        tabu = revisits(pop, neighbours(), self.ball) & ~records
        allowed = np.where(tabu, np.inf, losses)
        if allowed.min() < np.inf:
            pop.copy("x", "walker", donors=allowed.argmin())
        pop.intensified(records)
        pop.log(tabu=tabu.mean())
