"""Evolution strategies."""

from typing import Literal

import numpy as np
from pydantic import Field
from torch import Tensor

from distopt.algorithms.base import Algorithm
from distopt.population.handle import Population
from distopt.population.rows import Rows
from distopt.population.workers import Borrow


class ES(Algorithm):
    """Mirrored evolution strategies: a centre moves along the samples' rank-weighted sum.

    Sampling around the centre explores; the centre's step intensifies.
    """

    name = "es"
    paper = (
        "Salimans, Ho, Chen, Sidor and Sutskever 2017, "
        "Evolution strategies as a scalable alternative to reinforcement learning"
    )
    slots = 1
    tuned = {
        "function": {"mirror": True, "step": 0.3},
        "whole": {"step": 0.2, "rate": 0.7, "beta1": 0.9},
        "blocks": {"optimizer": "sgd", "rate": 8.0, "step": 0.1, "stint": 2},
    }
    scaling = {"inherit": 0.67}
    saturation = 5.5

    optimizer: Literal["adam", "sgd"] = "adam"
    """What moves the centre. Adam's first steps see only signs, so `sgd` suits a short stint."""
    rate: float = Field(0.5, gt=0, le=100)
    """The optimiser's rate, as a multiple of the step size."""
    beta1: float = Field(0.5, ge=0, lt=1)
    """Adam's decay for the mean of the estimates."""
    beta2: float = Field(0.99, ge=0, lt=1)
    """Adam's decay for their square."""

    def start(self, pop: Population) -> None:
        pop.declare("centre", "m", "v", shared=True)
        pop.state["median"] = np.inf
        if pop.bounded:
            pop.scatter("centre")

    def explore(self, pop: Population) -> None:
        pop.sample("x", pop.borrow("centre", 0))
        pop.explored(pop.score("x") < pop.state["median"])

    def intensify(self, pop: Population) -> None:
        losses = pop.score("x")
        # Centred ranks: the share of samples that are worse, less the share that are better.
        ordered = np.sort(losses)
        better = np.searchsorted(ordered, losses, "left")
        worse = pop.size - np.searchsorted(ordered, losses, "right")
        # The weights add up to 0, so the centre cancels out of the sum.
        uphill = pop.mix("x", (better - worse) / (pop.size**2 * pop.step))
        pop.move(
            ("centre", "m", "v"),
            self._step,
            uphill=uphill,
            t=pop.age + 1,
            rate=self.rate * pop.step,
            bounded=pop.bounded,
        )
        median = float(ordered[pop.size // 2])
        pop.intensified(median < pop.state["median"])
        pop.state["median"] = median

    def answer(self, pop: Population) -> Borrow:
        return pop.borrow("centre", 0)

    def _step(
        self, rows: Rows, uphill: Tensor, t: int, rate: float, bounded: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        m, v = rows.m, rows.v
        if self.optimizer == "adam":
            m = self.beta1 * m + (1 - self.beta1) * uphill
            v = self.beta2 * v + (1 - self.beta2) * uphill * uphill
            uphill = m / (1 - self.beta1**t) / ((v / (1 - self.beta2**t)).sqrt() + 1e-8)
        centre = rows.centre - rate * uphill
        return centre.clamp(-1, 1) if bounded else centre, m, v
