"""The firefly algorithm."""

import numpy as np
from pydantic import Field
from torch import Tensor

from distopt.algorithms.base import Algorithm
from distopt.population.handle import Population
from distopt.population.rows import Rows


class Firefly(Algorithm):
    """Each firefly moves toward every brighter one in turn, and then takes a random step.

    The attractions intensify and the step explores. Every actor needs nearly every row.
    """

    name = "firefly"
    paper = "Yang 2009, Firefly algorithms for multimodal optimization"
    largest = 1024  # the coordinator follows every pair
    populations = {"function": 32, "whole": 64, "blocks": 64}
    tuned = {
        "whole": {"gamma": 4.0, "blend": 0.25},
        "blocks": {"gamma": 4.0, "beta_min": 0.02, "inherit": 1.3},
    }

    beta_min: float = Field(0.2, ge=0, le=1)
    """The attraction from afar. At distance d it is beta_min + (1 - beta_min) exp(-gamma d^2)."""
    gamma: float = Field(1.0, ge=0, le=1e6)
    """The absorption of light. The unit of d is the root mean square distance between fireflies."""

    def advance(self, pop: Population) -> None:
        losses = pop.standing("x")
        shares = self.attract(pop.sketch("x"), losses)
        pop.move("x", _gather, swarm=pop.borrow("x"), shares=shares)
        improved, drawn = pop.score("x") < losses, losses > losses.min()
        pop.intensified(improved[drawn])
        pop.explored(improved[~drawn])

    def attract(self, places: np.ndarray, losses: np.ndarray) -> np.ndarray:
        """`[size, size]`: each firefly's share in where each ends up, the brightest pulling last.

        The moves are linear, so they are made on sketches here and on the rows in one product.
        """
        size, order = len(losses), np.argsort(-losses, kind="stable")
        unit = 2 * places.var(0, ddof=1).sum() or 1.0  # of squared distances
        now, betas = places.copy(), np.zeros((size, size))
        for bright in order:
            drawn = losses > losses[bright]
            way = places[bright] - now[drawn]
            light = np.exp(-self.gamma * np.einsum("ij,ij->i", way, way) / unit)
            betas[drawn, bright] = self.beta_min + (1 - self.beta_min) * light
            now[drawn] += betas[drawn, bright, None] * way
        shares, left = np.zeros((size, size)), np.ones(size)
        for bright in order[::-1]:
            shares[:, bright] = left * betas[:, bright]
            left = left - shares[:, bright]
        return shares + np.diag(left)


def _gather(rows: Rows, swarm: Tensor, shares: Tensor) -> Tensor:
    return shares @ swarm + rows.noise()
