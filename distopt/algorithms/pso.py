"""Particle swarm optimisation."""

import math
from typing import Literal, Self

import numpy as np
from pydantic import Field, model_validator
from torch import Tensor

from distopt.algorithms.base import Algorithm
from distopt.algorithms.operators import around, ranks
from distopt.population.handle import Population
from distopt.population.orders import Borrow
from distopt.population.rows import Rows


class PSO(Algorithm):
    """Particle swarm optimisation: v = w v + c1 U (own best - x) + c2 U (leader - x); x += v.

    The flight explores. Scouts, which sample around the leader instead of flying, intensify.
    """

    name = "pso"
    paper = "Kennedy and Eberhart 1995, Particle swarm optimization"
    home = "best"
    slots = 3
    tuned = {
        "whole": {"step": 0.1, "inertia": 0.5, "c1": 0.5, "c2": 1.0, "turbulence": 1.0},
        "blocks": {"inertia": 0.5, "c1": 1.0, "c2": 1.0, "turbulence": 1.0, "blend": 0.5},
    }

    inertia: float = Field(0.7298, ge=0, le=2)
    """w, the share of its velocity that a particle keeps."""
    final_inertia: float | None = Field(None, ge=0, le=2)
    """If set, w falls in a straight line to this value as the budget is spent."""
    c1: float = Field(1.49618, ge=0, le=10)
    """The pull of a particle's own best place."""
    c2: float = Field(1.49618, ge=0, le=10)
    """The pull of the leader."""
    constriction: bool = False
    """Multiply the whole velocity by Clerc's factor in place of w. It needs c1 + c2 > 4."""
    speed_limit: float | None = Field(0.5, gt=0)
    """The largest velocity along any coordinate, in the units of `step`."""
    neighbourhood: Literal["global", "ring"] = "global"
    """Whose best is the leader: the whole swarm's, or that of a particle and its two neighbours."""
    turbulence: float = Field(0.0, ge=0, le=100)
    """Random steps added to each flight. They keep a swarm from collapsing in many dimensions."""
    scouts: float = Field(0.1, ge=0, lt=1)
    """The worst share of particles, which sample around the leader. 0 is the paper's rule."""

    @model_validator(mode="after")
    def _constriction_converges(self) -> Self:
        if self.constriction and self.c1 + self.c2 <= 4:
            raise ValueError(
                "Constriction needs algorithm.c1 + algorithm.c2 > 4, such as 2.05 each"
            )
        return self

    def start(self, pop: Population) -> None:
        super().start(pop)
        pop.declare("v")
        pop.copy("x", "best")

    def advance(self, pop: Population) -> None:
        losses = pop.standing("best")
        scouts = ranks(losses) >= pop.size - int(self.scouts * pop.size)
        self.fly(pop, ~scouts, losses)
        self.scout(pop, scouts, losses)
        improved = pop.keep_better("x", "best")
        pop.explored(improved[~scouts])
        pop.intensified(improved[scouts])

    def fly(self, pop: Population, particles: np.ndarray, losses: np.ndarray) -> None:
        """Exploration: the velocity rule."""
        inertia = self.inertia_now(pop)
        leader = self._leaders(pop, particles, losses)
        pop.move(("x", "v"), self._fly, particles, leader=leader, inertia=inertia)
        pop.log(inertia=inertia)

    def scout(self, pop: Population, scouts: np.ndarray, losses: np.ndarray) -> None:
        """Intensification: a random step from the leader."""
        pop.move("x", around, scouts, centre=pop.borrow("best", losses.argmin()))

    def inertia_now(self, pop: Population) -> float:
        if self.constriction:
            return 1.0
        if self.final_inertia is None:
            return self.inertia
        return self.inertia + (self.final_inertia - self.inertia) * pop.progress

    def _leaders(self, pop: Population, particles: np.ndarray, losses: np.ndarray) -> Borrow:
        if self.neighbourhood == "global":
            return pop.borrow("best", losses.argmin())
        ring = (pop.agents[particles, None] + [-1, 0, 1]) % pop.size
        return pop.borrow("best", ring[np.arange(len(ring)), losses[ring].argmin(1)])

    def _fly(self, rows: Rows, leader: Tensor, inertia: float) -> tuple[Tensor, Tensor]:
        v = (
            inertia * rows.v
            + self.c1 * rows.uniform() * (rows.best - rows.x)
            + self.c2 * rows.uniform() * (leader - rows.x)
        )
        if self.constriction:
            phi = self.c1 + self.c2
            v = v * (2 / (phi - 2 + math.sqrt(phi * phi - 4 * phi)))
        if self.speed_limit is not None:
            v = v.clamp(-self.speed_limit, self.speed_limit)
        if self.turbulence:
            return rows.x + v + self.turbulence * rows.noise(), v
        return rows.x + v, v
