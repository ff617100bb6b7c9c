"""Operators that several algorithms share."""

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


def around(rows: Rows, centre: Tensor) -> Tensor:
    """A random step from a borrowed row."""
    return centre + rows.noise()
