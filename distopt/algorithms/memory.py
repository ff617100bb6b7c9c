"""What some rules remember beside their agents: the best row so far, and recent places."""

import numpy as np

from distopt.algorithms.base import Algorithm
from distopt.population.commands import Borrow
from distopt.population.handle import Population


class Led(Algorithm):
    """A rule whose agents may all get worse, so that the best row so far has a slot, `leader`."""

    def start(self, pop: Population) -> None:
        super().start(pop)
        pop.declare("leader", rows=1)
        pop.copy("x", "leader", donors=pop.score("x").argmin())

    def crown(self, pop: Population) -> np.ndarray:
        """Score the agents. Returns which beat the leader on this batch; the best replaces it."""
        losses = pop.score("x")
        better = losses < pop.score("leader")
        if better.any():
            pop.copy("x", "leader", donors=losses.argmin())
        return better

    def answer(self, pop: Population) -> Borrow:
        return super().answer(pop) if self.blend else pop.borrow("leader", 0)


def forget_places(pop: Population, walkers: int, length: int) -> None:
    """Give each walker an empty trail, which holds sketches of its last `length` places."""
    pop.state["trails"] = np.full((walkers, length, 1), np.inf)


def remember_places(pop: Population, walkers: np.ndarray, places: np.ndarray) -> None:
    """Add a place to the trail of each walker in a mask, in place of its oldest."""
    trails = pop.state["trails"]
    trails = np.broadcast_to(trails, (*trails.shape[:2], places.shape[1])).copy()
    trails[walkers] = np.concatenate([trails[walkers, 1:], places[:, None]], axis=1)
    pop.state["trails"] = trails


def revisits(pop: Population, places: np.ndarray, radius: float) -> np.ndarray:
    """Which places are within `radius` steps of their own walker's trail, or of the only one."""
    apart = np.linalg.norm(places[:, None] - pop.state["trails"], axis=2)
    return (apart < radius * pop.step).any(1)
