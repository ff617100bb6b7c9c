"""The bat algorithm, and its self-adaptive hybrid."""

from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator
from torch import Tensor

from distopt.algorithms.base import Algorithm
from distopt.algorithms.de import Differential
from distopt.algorithms.operators import around, redraw, strangers
from distopt.population.handle import Population
from distopt.population.rows import Rows

# An adaptive bat's loudness and pulse rate.
LOW, HIGH = (0.9, 0.001), (1.0, 0.1)


class Colony(Algorithm):
    """Bats with a place `x`, a velocity `v`, a loudness A and a pulse rate r."""

    slots = 3

    f_min: float = Field(0.0, ge=-10, le=10)
    """The lowest frequency. A negative one draws a bat toward the best."""
    f_max: float = Field(2.0, ge=-10, le=10)
    """The highest frequency."""

    @model_validator(mode="after")
    def _frequencies_ascend(self) -> Self:
        if self.f_min > self.f_max:
            raise ValueError("algorithm.f_min must not be above algorithm.f_max")
        return self

    def start(self, pop: Population) -> None:
        super().start(pop)
        pop.declare("v")

    def fly(self, pop: Population, best: int, pulse: np.ndarray) -> np.ndarray:
        """Exploration: v += (x - best) f. Returns the bats, U > r, that take a local step."""
        frequency = pop.rng.uniform(self.f_min, self.f_max, pop.size)
        pop.move(("trial", "v"), _fly, best=pop.borrow("x", best), frequency=frequency)
        return pop.rng.random(pop.size) > pulse

    def land(self, pop: Population, local: np.ndarray, loudness: np.ndarray) -> np.ndarray:
        """A bat takes a better trial when U < A. Returns which did."""
        better = pop.score("trial", also="x") < pop.score("x")
        accepted = better & (pop.rng.random(pop.size) < loudness)
        pop.copy("trial", "x", accepted)
        pop.explored(better[~local])
        pop.intensified(better[local])
        return accepted


class Bat(Colony):
    """The bat algorithm: v += (x - best) f, or a walk around the best, scaled by loudness.

    The flight explores and the walk intensifies. A bat that improves gets quieter and walks less.
    """

    name = "bat"
    paper = "Yang 2010, A new metaheuristic bat-inspired algorithm"
    tuned = {"whole": {"pulse": 0.1, "alpha": 1.0}, "blocks": {"pulse": 0.1, "inherit": 0.7}}

    loudness: float = Field(1.0, gt=0, le=1)
    """A at first: the chance of taking a better place, and the walk's multiple of the step size."""
    pulse: float = Field(0.5, ge=0, le=1)
    """r0, which the pulse rate rises to from 0. A bat walks when a uniform draw exceeds r."""
    alpha: float = Field(0.99, gt=0, le=1)
    """The factor that lowers A when a bat takes a better place."""
    gamma: float = Field(0.9, gt=0)
    """Then, in generation t, r becomes r0 (1 - exp(-gamma t))."""

    def start(self, pop: Population) -> None:
        super().start(pop)
        pop.state |= {"loudness": np.full(pop.size, self.loudness), "pulse": np.zeros(pop.size)}

    def advance(self, pop: Population) -> None:
        loudness, pulse = pop.state["loudness"], pop.state["pulse"]
        best = int(pop.standing("x").argmin())
        walking = self.fly(pop, best, pulse)
        reach = float(loudness.mean())
        pop.move("trial", around, walking, centre=pop.borrow("x", best), reach=reach)
        accepted = self.land(pop, walking, loudness)
        loudness[accepted] *= self.alpha
        pulse[accepted] = self.pulse * (1 - np.exp(-self.gamma * (pop.age + 1)))
        pop.log(loudness=loudness.mean(), pulse=pulse.mean())


class AdaptiveBat(Colony, Differential):
    """Bats that redraw their loudness and pulse rate, and step locally by differential evolution.

    The flight explores. DE/best/1/bin intensifies.
    """

    name = "adaptive-bat"
    paper = "Fister, Fong, Brest and Fister 2014, A novel hybrid self-adaptive bat algorithm"
    smallest = 3
    slots = 5  # x, v, trial, and the two that a generation borrows
    tuned = {
        "function": {"weight": 0.7},
        "whole": {"crossover": 1.0, "turbulence": 1.0},
        "blocks": {"crossover": 1.0, "turbulence": 1.0, "inherit": 0.7},
    }

    redraw: float = Field(0.1, ge=0, le=1)
    """The chance, in each generation, that a bat tries a new loudness, and a new pulse rate."""

    def start(self, pop: Population) -> None:
        super().start(pop)
        if "traits" not in pop.state:
            pop.state["traits"] = pop.rng.uniform(LOW, HIGH, (pop.size, 2))

    def advance(self, pop: Population) -> None:
        tried = redraw(pop.rng, pop.state["traits"], LOW, HIGH, self.redraw)
        loudness, pulse = tried.T
        best = int(pop.standing("x").argmin())
        local = self.fly(pop, best, pulse)
        pair = strangers(pop.rng, pop.agents[local], pop.size, 2)
        self.differ(pop, pop.agents[local], best, *pair)
        accepted = self.land(pop, local, loudness)
        pop.state["traits"] = np.where(accepted[:, None], tried, pop.state["traits"])
        pop.log(**self.findings(pop))

    def findings(self, pop: Population) -> dict[str, Any]:
        if "traits" not in pop.state:
            return {}
        loudness, pulse = pop.state["traits"].mean(0).tolist()
        return {"loudness": loudness, "pulse": pulse}


def _fly(rows: Rows, best: Tensor, frequency: Tensor) -> tuple[Tensor, Tensor]:
    v = rows.v + (rows.x - best) * frequency
    return rows.x + v, v
