"""The wolf search algorithm."""

from typing import Any

import numpy as np
from pydantic import Field
from torch import Tensor

from distopt.algorithms.base import Algorithm
from distopt.algorithms.operators import forget_places, remember_places, revisits, wander
from distopt.population.handle import Population, distances
from distopt.population.rows import Rows


class Wolf(Algorithm):
    """Wolf search: each wolf hunts nearby, joins the best wolf in sight, and may flee out of sight.

    A move is kept only if it improves. This is not the Grey Wolf Optimizer.
    """

    name = "wolf"
    paper = "Fong, Deb and Yang, A heuristic optimization method inspired by wolf preying behavior"
    largest = 4096  # the coordinator holds every distance
    slots = 3  # x, trial, and the peers that a generation borrows
    populations = {"function": 32, "whole": 64, "blocks": 64}
    tuned = {
        "function": {"memory": 4},
        "whole": {"p_a": 0.95},
        "blocks": {"p_a": 0.95, "beta0": 0.1, "radius": 0.2}
        | {"step": 0.1, "stint": 4, "blend": 1.0, "inherit": 8.0},
    }
    scaling = {"inherit": 0.8, "beta0": -1, "stint": -0.33}
    saturation = 5.5

    radius: float = Field(0.5, gt=0, le=1)
    """The visual radius, as a quantile of the distances between wolves."""
    beta0: float = Field(1.0, gt=0, le=4)
    """The attraction at distance 0. At d times the wolves' mean distance it is beta0 exp(-d^2)."""
    p_a: float = Field(0.8, ge=0, le=1)
    """A wolf flees when a uniform draw exceeds this."""
    leap: float = Field(2.0, ge=1, le=100)
    """A flight's length is between one visual radius and this many."""
    memory: int = Field(0, ge=0, le=1024)
    """How many of its last finds a wolf remembers. A local step back to one is not scored."""
    ball: float = Field(0.25, gt=0, le=1)
    """The radius of a remembered place, as a multiple of the step size."""

    def start(self, pop: Population) -> None:
        pop.scatter("x")  # it is scored with the first hunt
        forget_places(pop, pop.size, self.memory)

    def advance(self, pop: Population) -> None:
        self.prowl(pop, self.radius, 1.0, self.p_a)

    def prowl(self, pop: Population, radius: Any, reach: Any, p_a: Any) -> None:
        """One generation. Each trait is a number, or an array with an entry for each wolf."""
        apart = distances(self.hunt(pop, reach))
        fleeing = pop.rng.random(pop.size) > p_a
        others = apart[~np.eye(pop.size, dtype=bool)]
        sight = np.full(pop.size, np.quantile(others, radius))
        joining = self.join(pop, ~fleeing, apart, sight)
        self.flee(pop, fleeing, sight)
        improved = np.zeros(pop.size, bool)
        improved[joining | fleeing] = pop.keep_better("trial", "x", joining | fleeing)
        pop.intensified(improved[joining])
        pop.explored(improved[fleeing])

    def hunt(self, pop: Population, reach: Any) -> np.ndarray:
        """Intensification: a local step, unless it leads to a remembered place.

        Returns sketches of where the wolves then are, which cost no trip of their own.
        """
        pop.move("trial", wander, reach=reach)
        before, tried = pop.sketch_later("x", None), pop.sketch_later("trial", None)
        new = ~revisits(pop, tried(), self.ball) if self.memory else np.ones(pop.size, bool)
        found = np.zeros(pop.size, bool)
        found[new] = pop.keep_better("trial", "x", new)
        if self.memory:
            remember_places(pop, found, tried()[found])
        pop.intensified(found[new])
        return np.where(found[:, None], tried(), before())

    def join(
        self, pop: Population, wolves: np.ndarray, apart: np.ndarray, sight: np.ndarray
    ) -> np.ndarray:
        """Intensification: toward the best wolf in sight, if it is better. Returns who moves."""
        losses = pop.score("x")
        peers = np.where(apart <= sight[:, None], losses, np.inf).argmin(1)
        joining = wolves & (losses[peers] < losses)
        # In units of the mean distance: raw ones would make the attraction 0 at a network's size.
        unit = float(apart.sum()) / (pop.size * (pop.size - 1)) or 1.0
        d = apart[pop.agents, peers][joining] / unit
        beta = self.beta0 * np.exp(-(d**2))
        pop.move("trial", _approach, joining, peer=pop.borrow("x", peers[joining]), beta=beta)
        return joining

    def flee(self, pop: Population, wolves: np.ndarray, sight: np.ndarray) -> None:
        """Exploration: a jump out of sight, and of at least one step."""
        radii = pop.rng.uniform(1, self.leap, wolves.sum())
        pop.move("trial", wander, wolves, reach=radii * np.maximum(sight[wolves] / pop.step, 1))


def _approach(rows: Rows, peer: Tensor, beta: Tensor) -> Tensor:
    return rows.x + beta * (peer - rows.x)
