"""Operators that several algorithms share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distopt.population.rows import Rows


def ranks(losses: np.ndarray) -> np.ndarray:
    """Each loss's place, from 0 for the best. Ties go to the lower index."""
    return np.argsort(np.argsort(losses, kind="stable"))


def tournament(rng: np.random.Generator, losses: np.ndarray, count: int, size: int) -> np.ndarray:
    """The winners of `count` tournaments among `size` agents drawn at random."""
    entrants = rng.integers(len(losses), size=(count, size))
    return entrants[np.arange(count), losses[entrants].argmin(1)]


def cut_sites(rng: np.random.Generator, count: int, width: int) -> np.ndarray:
    """`[count, 2]` ordered sites for `splice`."""
    return np.sort(rng.integers(width + 1, size=(count, 2)), axis=1)


def splice(rows: Rows, mother: Tensor, father: Tensor, sites: Tensor) -> Tensor:
    """Two-point crossover: the father's genes from the first site up to the second."""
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


def mean_distance(apart: np.ndarray) -> float:
    """The unit in which attraction fades: raw distances would make it 0 at a network's size."""
    return float(apart.sum()) / (len(apart) * (len(apart) - 1)) or 1.0


def velocity(
    x: Any, v: Any, best: Any, leader: Any, pulls: Sequence[Any], uniform: Callable[[], Any]
) -> Any:
    """The particle swarm's rule, on tensors or arrays. `pulls` are w, c1 and c2."""
    inertia, c1, c2 = pulls
    return inertia * v + c1 * uniform() * (best - x) + c2 * uniform() * (leader - x)


def stir(rows: Rows, x: Tensor, turbulence: float) -> Tensor:
    """`x` plus this many random steps."""
    return x + turbulence * rows.noise() if turbulence else x
