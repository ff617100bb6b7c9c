"""What several algorithms share: selection, moves, and memories of good and recent places."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from distopt.algorithms.base import Algorithm
from distopt.population.handle import Population
from distopt.population.rows import Rows
from distopt.population.workers import Borrow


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


def ranks(losses: np.ndarray) -> np.ndarray:
    """Each loss's place, from 0 for the best. Ties go to the lower index."""
    return np.argsort(np.argsort(losses, kind="stable"))


def tournament(rng: np.random.Generator, losses: np.ndarray, count: int, size: int) -> np.ndarray:
    """The winners of `count` tournaments among `size` agents drawn at random."""
    entrants = rng.integers(len(losses), size=(count, size))
    return entrants[np.arange(count), losses[entrants].argmin(1)]


def splice(pop: Population, children: np.ndarray, mother: Borrow, father: Borrow) -> None:
    """Two-point crossover: a child has its father's genes from one random site up to another."""
    sites = np.sort(pop.rng.integers(pop.width + 1, size=(len(children), 2)), axis=1)
    pop.move("x", _splice, children, mother=mother, father=father, sites=sites)


def _splice(rows: Rows, mother: Tensor, father: Tensor, sites: Tensor) -> Tensor:
    genes = rows.columns()
    return torch.where((genes >= sites[:, :1]) & (genes < sites[:, 1:]), father, mother)


def wander(rows: Rows, reach: Tensor | float = 1.0) -> Tensor:
    """A random step from `x`, of `reach` times the current step size."""
    return rows.x + reach * rows.noise()


def around(rows: Rows, centre: Tensor, reach: float = 1.0) -> Tensor:
    """A random step from a borrowed row."""
    return centre.add(rows.noise(), alpha=reach)


def roulette(rng: np.random.Generator, losses: np.ndarray, count: int) -> np.ndarray:
    """Agents drawn in proportion to 1 / (1 + error). Negative losses are first lifted to 0."""
    if not np.isfinite(losses).any():
        return rng.integers(len(losses), size=count)
    wheel = np.cumsum(1 / (1 + (losses - min(losses.min(), 0))))
    return np.searchsorted(wheel / wheel[-1], rng.random(count), "right")


def strangers(rng: np.random.Generator, agents: np.ndarray, size: int, count: int) -> np.ndarray:
    """`[count, len(agents)]` agents of a population, which differ from each other and their own."""
    taken = agents[None]
    for known in range(1, count + 1):
        picks = rng.integers(size - known, size=len(agents))
        for earlier in np.sort(taken, axis=0):
            picks = picks + (picks >= earlier)
        taken = np.vstack([taken, picks])
    return taken[1:]


def redraw(
    rng: np.random.Generator, values: np.ndarray, low: Any, high: Any, chance: float
) -> np.ndarray:
    """Each value, or with this chance a uniform draw from its range."""
    fresh = rng.uniform(low, high, values.shape)
    return np.where(rng.random(values.shape) < chance, fresh, values)


def stir(rows: Rows, x: Tensor, turbulence: float) -> Tensor:
    """`x` plus this many random steps."""
    return x + turbulence * rows.noise() if turbulence else x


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
