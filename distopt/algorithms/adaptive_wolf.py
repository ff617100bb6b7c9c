"""The self-adaptive wolf search algorithm."""

from typing import Any

import numpy as np
from pydantic import Field

from distopt.algorithms.operators import redraw
from distopt.algorithms.wolf import Wolf
from distopt.population.handle import Population

# The visual radius, the local step's multiple, and p_a.
LOW, HIGH = (0.1, 0.5, 0.5), (1.0, 2.0, 1.0)


class AdaptiveWolf(Wolf):
    """Wolf search in which each wolf redraws its radius, step and p_a, and keeps what helped.

    A reconstruction. The settings `radius` and `p_a` are where every wolf starts.
    """

    name = "adaptive-wolf"
    paper = "Song, Fong and Tang 2016, Self-adaptive wolf search algorithm"

    redraw: float = Field(0.1, ge=0, le=1)
    """The chance, in each generation, that a wolf tries a new value of each trait."""

    def start(self, pop: Population) -> None:
        super().start(pop)
        pop.state.setdefault("traits", np.tile([self.radius, 1.0, self.p_a], (pop.size, 1)))

    def advance(self, pop: Population) -> None:
        tried = redraw(pop.rng, pop.state["traits"], LOW, HIGH, self.redraw)
        before = pop.score("x")
        self.prowl(pop, *tried.T)
        gains = np.subtract(before, pop.score("x"), out=np.zeros(pop.size), where=before < np.inf)
        # Any gain at all would favour the shortest steps, which succeed most often.
        helped = gains > np.median(gains)
        pop.state["traits"] = np.where(helped[:, None], tried, pop.state["traits"])
        pop.log(**self.findings(pop))

    def findings(self, pop: Population) -> dict[str, Any]:
        if "traits" not in pop.state:
            return {}
        radius, reach, p_a = pop.state["traits"].mean(0).tolist()
        return {"radius": radius, "reach": reach, "p_a": p_a}
