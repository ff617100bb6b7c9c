"""Differential evolution."""

from typing import Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from pydantic import Field
from torch import Tensor

from distopt.algorithms.base import Algorithm
from distopt.algorithms.operators import stir, strangers
from distopt.population.handle import Population
from distopt.population.rows import Rows


class Differential(Algorithm):
    """A rule that makes trials from the differences between agents."""

    weight: float = Field(0.5, gt=0, le=2)
    """F, the multiple of the difference between two agents that is added to the base."""
    crossover: float = Field(0.9, ge=0, le=1)
    """CR, the chance that a gene comes from the mutant. One gene always does."""
    turbulence: float = Field(0.0, ge=0, le=100)
    """Random steps added to each mutant: a few agents' differences span few of many dimensions."""

    def differ(
        self, pop: Population, agents: np.ndarray, base: ArrayLike, a: np.ndarray, b: np.ndarray
    ) -> None:
        """Write trials: base + F (a - b), crossed gene by gene with the agent's own place."""
        donors = {"base": pop.borrow("x", base), "a": pop.borrow("x", a), "b": pop.borrow("x", b)}
        sure = pop.rng.integers(pop.width, size=len(agents))
        pop.move("trial", self._differ, agents, sure=sure, **donors)

    def _differ(self, rows: Rows, base: Tensor, a: Tensor, b: Tensor, sure: Tensor) -> Tensor:
        mutant = stir(rows, base + self.weight * (a - b), self.turbulence)
        taken = (rows.uniform() < self.crossover) | (rows.columns() == sure)
        return torch.where(taken, mutant, rows.x)


class DE(Differential):
    """Differential evolution: base + F (a - b), crossed with an agent, replaces it if better.

    The differences explore while the agents are far apart. Selection intensifies.
    """

    name = "de"
    paper = (
        "Storn and Price 1997, Differential evolution: a simple and efficient heuristic for "
        "global optimization over continuous spaces"
    )
    smallest = 4
    slots = 5  # x, trial, and the three that a generation borrows
    populations = {"function": 48, "whole": 64, "blocks": 128}
    tuned = {
        "whole": {"base": "best", "crossover": 1.0, "turbulence": 1.0, "blend": 1.0},
        "blocks": {"crossover": 1.0, "turbulence": 1.0, "inherit": 2.0},
    }

    base: Literal["rand", "best"] = "rand"
    """What the difference is added to: a third agent, or the best."""

    def explore(self, pop: Population) -> None:
        third, a, b = strangers(pop.rng, pop.agents, pop.size, 3)
        base = third if self.base == "rand" else pop.standing("x").argmin()
        self.differ(pop, pop.agents, base, a, b)

    def intensify(self, pop: Population) -> None:
        improved = pop.keep_better("trial", "x")
        (pop.explored if self.base == "rand" else pop.intensified)(improved)
