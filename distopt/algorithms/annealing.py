"""Simulated annealing."""

import numpy as np
from pydantic import Field

from distopt.algorithms.base import Algorithm
from distopt.algorithms.operators import wander
from distopt.population.handle import Population


class Annealing(Algorithm):
    """Independent annealing chains: a worse neighbour is accepted with probability exp(-delta / T).

    Neighbours are drawn at sqrt(T / T0) times the step size. Downhill moves intensify; uphill
    moves explore.
    """

    name = "annealing"
    paper = "Rere, Fanany and Arymurthy 2015, Simulated annealing algorithm for deep learning"
    smallest = 1
    populations = {"function": 8, "whole": 4, "blocks": 128}
    tuned = {
        "function": {"shrink": 1.0},
        "whole": {"step": 0.05, "cooling": 1.0, "warmth": 0.05, "blend": 0.0},
        "blocks": {"cooling": 0.9, "period": 2, "warmth": 0.05}
        | {"step": 0.1, "stint": 2, "blend": 1.0, "inherit": 17.0},
    }
    scaling = {"inherit": 0.54}

    temperature: float | None = Field(None, gt=0)
    """T0, in the loss's units. By default it is measured, with `warmth`."""
    warmth: float = Field(0.2, ge=0, le=100)
    """A measured T0 is this share of the mean change in loss that the first neighbours make."""
    cooling: float | None = Field(None, gt=0, le=1)
    """The factor that lowers T. By default T falls to a millionth of T0 over the budget."""
    period: int = Field(10, ge=1)
    """Generations between coolings."""
    exchange: int | None = Field(None, ge=1)
    """If set, every this many generations the worse half of the chains restart from the better."""

    def start(self, pop: Population) -> None:
        super().start(pop)
        pop.state |= {"heat": 1.0, "t0": self.temperature}

    def advance(self, pop: Population) -> None:
        delta = self.propose(pop)
        downhill = self.descend(pop, delta)
        self.climb(pop, delta, ~downhill)
        if (pop.age + 1) % self.period == 0:
            self.cool(pop)
        if self.exchange and (pop.age + 1) % self.exchange == 0:
            order = np.argsort(pop.score("x"), kind="stable")
            half = pop.size // 2
            pop.copy("x", "x", order[::-1][:half], donors=order[:half])

    def propose(self, pop: Population) -> np.ndarray:
        """Draw a neighbour for each chain. Returns how much worse each is."""
        pop.move("trial", wander, reach=pop.state["heat"] ** 0.5)
        new, old = pop.score("trial", also="x"), pop.score("x")
        delta = np.subtract(new, old, out=np.full(pop.size, np.inf), where=np.isfinite(new))
        if pop.state["t0"] is None and np.isfinite(delta).any():
            pop.state["t0"] = self.warmth * float(np.abs(delta[np.isfinite(delta)]).mean())
        return delta

    def descend(self, pop: Population, delta: np.ndarray) -> np.ndarray:
        """Intensification: take every better neighbour."""
        downhill = delta < 0
        pop.copy("trial", "x", downhill)
        pop.intensified(downhill)
        return downhill

    def climb(self, pop: Population, delta: np.ndarray, uphill: np.ndarray) -> None:
        """Exploration: take a worse neighbour when U < exp(-delta / T)."""
        temperature = (pop.state["t0"] or 0.0) * pop.state["heat"]
        accepted = uphill & (delta < -temperature * np.log1p(-pop.rng.random(pop.size)))
        pop.copy("trial", "x", accepted)
        pop.explored(accepted[uphill])
        pop.log(temperature=temperature)

    def cool(self, pop: Population) -> None:
        pop.state["heat"] = pop.state["heat"] * self.cooling if self.cooling else 1e-6**pop.progress
