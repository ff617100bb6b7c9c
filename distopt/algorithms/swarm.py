"""The flight that the particle swarms share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import Field
from torch import Tensor

from distopt.algorithms.base import Algorithm
from distopt.algorithms.operators import stir, velocity
from distopt.population.commands import Borrow
from distopt.population.handle import Population
from distopt.population.rows import Rows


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
