"""Particle swarm optimisation."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator
from torch import Tensor

from distopt.algorithms.base import Algorithm
from distopt.algorithms.operators import around, ranks, stir
from distopt.population.handle import Population
from distopt.population.rows import Rows
from distopt.population.workers import Borrow


def velocity(
    x: Any, v: Any, best: Any, leader: Any, pulls: Sequence[Any], uniform: Callable[[], Any]
) -> Any:
    """The particle swarm's rule, on tensors or arrays. `pulls` are w, c1 and c2."""
    inertia, c1, c2 = pulls
    return inertia * v + c1 * uniform() * (best - x) + c2 * uniform() * (leader - x)


class Swarm(Algorithm):
    """Particles with a place `x`, a velocity `v` and their own `best` place."""

    slots = 3

    inertia: float = Field(0.7298, ge=0, le=2)
    """w, the share of its velocity that a particle keeps."""
    c1: float = Field(1.49618, ge=0, le=10)
    """The pull of a particle's own best place."""
    c2: float = Field(1.49618, ge=0, le=10)
    """The pull of the leader."""
    speed_limit: float | None = Field(0.5, gt=0)
    """The largest velocity along any coordinate, in the units of `step`."""
    turbulence: float = Field(0.0, ge=0, le=100)
    """Random steps added to each flight. They keep a swarm from collapsing in many dimensions."""

    def start(self, pop: Population) -> None:
        super().start(pop)
        pop.declare("v")
        pop.copy("x", "best")

    def fly(self, pop: Population, particles: np.ndarray, leader: Borrow) -> None:
        """The velocity rule."""
        w, c1, c2, limit = self.coefficients(pop, particles)
        pop.move(("x", "v"), self._fly, particles, leader=leader, w=w, c1=c1, c2=c2, limit=limit)
        pop.log(inertia=np.mean(w))

    def coefficients(self, pop: Population, particles: np.ndarray) -> Sequence[Any]:
        """w, c1, c2 and the speed limit: numbers, or arrays with an entry for each particle."""
        return self.inertia, self.c1, self.c2, self.speed_limit

    def _fly(
        self, rows: Rows, leader: Tensor, w: Any, c1: Any, c2: Any, limit: Any
    ) -> tuple[Tensor, Tensor]:
        v = velocity(rows.x, rows.v, rows.best, leader, (w, c1, c2), rows.uniform)
        if limit is not None:
            v = v.clamp(-limit, limit)
        return stir(rows, rows.x + v, self.turbulence), v


class PSO(Swarm):
    """Particle swarm optimisation: v = w v + c1 U (own best - x) + c2 U (leader - x); x += v.

    The flight explores. Scouts, which sample around the leader instead of flying, intensify.
    """

    name = "pso"
    paper = "Kennedy 2010, Particle swarm optimization"
    home = "best"
    tuned = {
        "whole": {"inertia": 0.5, "c1": 0.5, "c2": 1.0, "turbulence": 1.0, "blend": 0.0},
        "blocks": {"inertia": 0.5, "c1": 1.0, "c2": 0.1, "turbulence": 1.0}
        | {"scouts": 0.02, "stint": 2, "inherit": 3.0},
    }
    scaling = {"inherit": 0.75, "c2": -0.77, "scouts": -1}
    saturation = 2.7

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
