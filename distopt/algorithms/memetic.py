"""A memetic algorithm: gradient steps, selection and averaging."""

import numpy as np
from pydantic import Field
from torch import Tensor

from distopt.algorithms.pbt import PBT
from distopt.population.handle import Population
from distopt.population.rows import Rows


class Memetic(PBT):
    """All agents train by gradient, and the mean of the best replaces the worst and pulls the rest.

    Selection and genes are those of `pbt`. The mean cancels the noise of its parents' batches, and
    the pull keeps the agents close enough to be averaged. The run's result is such a mean.
    """

    name = "memetic"
    paper = "After ESGD (Cui and others 2018) and PAPA (Jolicoeur-Martineau and others 2023)"

    blend: float = Field(0.75, ge=0, le=1)
    """The best share of agents that are averaged. 0 is the leader alone."""
    pull: float = Field(0.5, ge=0, le=1)
    """The share of its way to the mean that a surviving agent goes after each round."""

    def select(self, pop: Population) -> np.ndarray:
        """Exploration: the worst agents, which are returned, start again from the mean."""
        worst, best = self.extremes(pop)
        keep = np.full(pop.size, 1 - self.pull)
        keep[worst] = 0
        pop.move("x", _approach, mean=self.answer(pop), keep=keep)
        self.bequeath(pop, worst, pop.rng.choice(best, len(worst)))
        return worst


def _approach(rows: Rows, mean: Tensor, keep: Tensor) -> Tensor:
    return mean + (keep * (rows.x - mean)).where(keep > 0, 0)  # a diverged agent may hold NaN
