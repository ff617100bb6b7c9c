"""Zhang's hybrid of a particle swarm and backpropagation."""

import math

from pydantic import Field

from distopt.algorithms.base import Turn
from distopt.algorithms.pso import PSO
from distopt.population.handle import Population


class PSOBP(PSO):
    """A particle swarm that hands its leader to backpropagation when it has stopped changing.

    The swarm explores, with an inertia that falls linearly and then exponentially. The gradient
    steps intensify, at the rate k exp(-mu0 t).
    """

    name = "pso-bp"
    paper = (
        "Zhang, Zhang, Lok and Lyu 2007, A hybrid particle swarm optimization-back-propagation "
        "algorithm for feed forward neural network training"
    )
    layers = "all"
    refiner = "sgd"
    populations = {"function": 32, "whole": 16, "blocks": 128}
    tuned = {"whole": {"step": 0.1}}

    final_inertia: float | None = Field(0.3, ge=0, le=2)
    """Where the straight part of the inertia's curve ends."""
    knee: float = Field(0.5, gt=0, le=1)
    """The share of the budget that the straight part takes."""
    tail: float = Field(0.25, gt=0)
    """After the knee, the inertia falls by a factor of e over each such share of the budget."""
    stagnation: int = Field(10, ge=1)
    """Generations without a new leader after which backpropagation takes a turn."""
    tolerance: float = Field(0.1, ge=0, lt=1)
    """A leader is new if it beats the last, on the same batch, by this share of the loss. 0 is the
    paper's rule, which suits data that fits in one batch."""
    k: float | None = Field(None, gt=0)
    """The first learning rate of each turn. By default it is the refiner's."""
    mu0: float = Field(0.003, ge=0)
    """The decay of the learning rate with each gradient step."""

    def start(self, pop: Population) -> None:
        super().start(pop)
        pop.declare("incumbent", rows=1)
        pop.state.setdefault("idle", 0)

    def advance(self, pop: Population) -> None:
        if pop.state["idle"] >= self.stagnation:  # the refined network is the one to beat now
            pop.declare("incumbent", rows=1)
            pop.state["idle"] = 0
        super().advance(pop)
        self.watch(pop)

    def watch(self, pop: Population) -> None:
        """Count the generations since the last new leader, which is re-scored on this batch."""
        losses, old = pop.score("best"), float(pop.score("incumbent")[0])
        margin = self.tolerance * abs(old) if math.isfinite(old) else 0.0
        if losses.min() < old - margin:
            pop.copy("best", "incumbent", donors=losses.argmin())
            pop.state["idle"] = 0
        else:
            pop.state["idle"] += 1

    def hand_over(self, pop: Population) -> Turn | None:
        return Turn(lr=self.k, decay=self.mu0) if pop.state["idle"] >= self.stagnation else None

    def inertia_at(self, progress: float) -> float:
        straight = super().inertia_at(min(progress / self.knee, 1))
        return straight * math.exp(-max(progress - self.knee, 0) / self.tail)
