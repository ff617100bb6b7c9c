"""Particle swarm optimisation."""

import math
from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from distopt.algorithms.operators import around, ranks
from distopt.algorithms.swarm import Swarm
from distopt.population.commands import Borrow
from distopt.population.handle import Population


class PSO(Swarm):
    """Particle swarm optimisation: v = w v + c1 U (own best - x) + c2 U (leader - x); x += v.

    The flight explores. Scouts, which sample around the leader instead of flying, intensify.
    """

    name = "pso"
    paper = "Kennedy 2010, Particle swarm optimization"
    home = "best"
    tuned = {
        "whole": {"inertia": 0.5, "c1": 0.5, "c2": 1.0, "turbulence": 1.0, "blend": 0.0},
        "blocks": {"inertia": 0.5, "c1": 1.0, "c2": 0.3, "turbulence": 1.0}
        | {"scouts": 0.02, "inherit": 2.5},
    }
    scaling = {"inherit": 0.75, "c2": -1.3, "scouts": -1}

    final_inertia: float | None = Field(None, ge=0, le=2)
    """If set, w falls in a straight line to this value as the budget is spent."""
    constriction: bool = False
    """Multiply the whole velocity by Clerc's factor in place of w. It needs c1 + c2 > 4."""
    neighbourhood: Literal["global", "ring"] = "global"
    """Whose best is the leader: the whole swarm's, or that of a particle and its two neighbours."""
    scouts: float = Field(0.1, ge=0, lt=1)
    """The worst share of particles, which sample around the leader. 0 is the paper's rule."""

    @model_validator(mode="after")
    def _constriction_converges(self) -> Self:
        if self.constriction and self.c1 + self.c2 <= 4:
            raise ValueError(
                "Constriction needs algorithm.c1 + algorithm.c2 > 4, such as 2.05 each"
            )
        return self

    def advance(self, pop: Population) -> None:
        losses = pop.standing("best")
        scouts = ranks(losses) >= pop.size - int(self.scouts * pop.size)
        self.fly(pop, ~scouts, self.leaders(pop, ~scouts, losses))
        pop.move("x", around, scouts, centre=self.leaders(pop, scouts, losses))
        improved = pop.keep_better("x", "best")
        pop.explored(improved[~scouts])
        pop.intensified(improved[scouts])

    def leaders(self, pop: Population, particles: np.ndarray, losses: np.ndarray) -> Borrow:
        """The best place that each of these particles knows of."""
        if self.neighbourhood == "global":
            return pop.borrow("best", losses.argmin())
        ring = (pop.agents[particles, None] + np.arange(-1, 2)) % pop.size
        return pop.borrow("best", ring[np.arange(len(ring)), losses[ring].argmin(1)])

    def coefficients(self, pop: Population, particles: np.ndarray) -> Sequence[Any]:
        if not self.constriction:
            return self.inertia_at(pop.progress), self.c1, self.c2, self.speed_limit
        phi = self.c1 + self.c2
        factor = 2 / (phi - 2 + math.sqrt(phi * phi - 4 * phi))
        return factor, factor * self.c1, factor * self.c2, self.speed_limit

    def inertia_at(self, progress: float) -> float:
        if self.final_inertia is None:
            return self.inertia
        return self.inertia + (self.final_inertia - self.inertia) * progress
