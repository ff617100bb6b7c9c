"""Meissner's optimized particle swarm."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from distopt.algorithms.operators import ranks
from distopt.algorithms.pso import PSO, velocity
from distopt.population.handle import Population
from distopt.population.workers import Borrow

TUNED = ("inertia", "final_inertia", "c1", "c2", "speed_limit")
LOW, HIGH = np.array([0, 0, 0, 0, 0.001]), np.array([1.2, 1.2, 4, 4, 1])
SUPER_PULLS = (0.6, 1.5, 1.5)
"""The superswarm's own w, c1 and c2."""


class OPSO(PSO):
    """Optimized PSO: a superswarm whose particles are PSO settings, each scored by a subswarm.

    The agents are dealt into the subswarms. The settings that it tunes start around those given.
    """

    name = "opso"
    paper = (
        "Meissner, Schmuker and Schneider 2006, Optimized particle swarm optimization (OPSO) "
        "and its application to artificial neural network training"
    )
    tuned = {"whole": {"span": 12}, "blocks": {"span": 12}}

    swarms: int = Field(4, ge=2, le=1 << 16)
    """Particles in the superswarm, and so subswarms. There are no more of them than agents."""
    span: int = Field(50, ge=1)
    """Generations in a round, after which the subswarms are scored and the superswarm moves."""
    spread: float = Field(0.1, gt=0, le=1)
    """How far the superswarm starts from the given settings, as a share of their ranges."""
    restart: bool = False
    """Start every round afresh, each subswarm alone, as the paper does. Otherwise they go on from
    where they are, under one leader."""

    @model_validator(mode="after")
    def _tunable(self) -> Self:
        if self.constriction:
            raise ValueError("opso tunes the inertia, so it cannot take algorithm.constriction")
        if self.restart and self.neighbourhood == "ring":
            raise ValueError("With algorithm.restart, a particle's neighbourhood is its subswarm")
        return self

    def start(self, pop: Population) -> None:
        if "super" not in pop.state:
            given = [self.inertia, self.inertia_at(1), self.c1, self.c2, self.speed_limit or 1]
            shape = min(self.swarms, pop.size), len(TUNED)
            x = (given + self.spread * (HIGH - LOW) * pop.rng.uniform(-1, 1, shape)).clip(LOW, HIGH)
            scores = np.full(len(x), np.inf)
            pop.state["super"] = {"x": x, "v": np.zeros(shape), "best": x, "scores": scores}
            pop.state["clock"] = 0
        super().start(pop)
        self.deal(pop)

    def advance(self, pop: Population) -> None:
        if pop.state["clock"] == self.span:
            pop.state["clock"] = 0
            if self.restart:
                super().start(pop)
            self.deal(pop)
        super().advance(pop)
        pop.state["clock"] += 1
        if pop.state["clock"] == self.span:
            self.tune(pop)

    def deal(self, pop: Population) -> None:
        """Deal the particles out by rank, back and forth, so that the subswarms start level."""
        count = len(pop.state["super"]["x"])
        lap, place = np.divmod(ranks(pop.standing("best")), count)
        pop.state["subswarm"] = np.where(lap % 2, count - 1 - place, place)

    def tune(self, pop: Population) -> None:
        """One step of the superswarm. A subswarm's score is the mean of its particles' bests."""
        old, subswarm = pop.state["super"], pop.state["subswarm"]
        scores = np.bincount(subswarm, pop.standing("best")) / np.bincount(subswarm)
        # Only rounds that start afresh can be compared with earlier ones.
        better = (scores < old["scores"]) | (not self.restart)
        best = np.where(better[:, None], old["x"], old["best"])
        scores = np.where(better, scores, old["scores"])
        leader, shape = best[scores.argmin()], best.shape
        v = velocity(old["x"], old["v"], best, leader, SUPER_PULLS, lambda: pop.rng.random(shape))
        x = (old["x"] + v).clip(LOW, HIGH)
        pop.state["super"] = {"x": x, "v": x - old["x"], "best": best, "scores": scores}

    def coefficients(self, pop: Population, particles: np.ndarray) -> Sequence[Any]:
        first, last, c1, c2, limit = pop.state["super"]["x"][pop.state["subswarm"][particles]].T
        progress = pop.state["clock"] / self.span if self.restart else pop.progress
        return first + (last - first) * progress, c1, c2, limit

    def leaders(self, pop: Population, particles: np.ndarray, losses: np.ndarray) -> Borrow:
        if not self.restart:
            return super().leaders(pop, particles, losses)
        subswarm, order = pop.state["subswarm"], np.argsort(losses, kind="stable")
        bests = order[np.unique(subswarm[order], return_index=True)[1]]
        return pop.borrow("best", bests[subswarm[particles]])

    def findings(self, pop: Population) -> dict[str, Any]:
        """The best settings so far, as `PSO` takes them."""
        found = pop.state.get("super")
        if not found or found["scores"].min() == np.inf:
            return {}
        return dict(zip(TUNED, found["best"][found["scores"].argmin()].tolist(), strict=True))
