"""What a move function sees: some agents' rows, and their random draws."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distopt.population.rng import NoiseKind, NoiseTable


@dataclass(frozen=True)
class RngKey:
    """The randomness of one move."""

    seed: int
    step: float
    noise: NoiseKind
    mirror: bool


class Rows:
    """The rows of `n` agents. `rows.x` is their slot `x`, as an `[n, d]` tensor.

    A move returns new rows and changes none in place.
    """

    def __init__(
        self,
        read: Callable[[str], Tensor],
        table: NoiseTable,
        key: RngKey,
        places: np.ndarray,
        width: int,
        trainer: Callable[[], Any],
    ) -> None:
        self._trainer = trainer
        self._read, self._table, self._key = read, table, key
        self._places = places  # each agent's place in the move's list of agents
        self._draws = 0
        self.width = width

    def __getattr__(self, slot: str) -> Tensor:
        if slot.startswith("_"):
            raise AttributeError(slot)
        return self[slot]

    def __getitem__(self, slot: str) -> Tensor:
        return self._read(slot)

    def columns(self) -> Tensor:
        """The numbers 0 to d - 1, for rules that pick genes by position."""
        return torch.arange(self.width, device=self._table.device)

    def uniform(self) -> Tensor:
        """A fresh draw from [0, 1) for each weight of each agent."""
        return self._draw("flat", self._places)

    def noise(self, kind: NoiseKind | None = None) -> Tensor:
        """A fresh random step of the current size, by default of the algorithm's `noise` kind.

        With `mirror`, the move's first and second agent get opposite steps, and so on.
        """
        key, kind = self._key, kind or self._key.noise
        ids = self._places // 2 if key.mirror else self._places
        if kind == "uniform":
            steps = self._draw("flat", ids).sub_(0.5).mul_(math.sqrt(12))
        else:
            steps = self._draw(kind, ids)
        sizes = np.where(key.mirror & (self._places % 2 == 1), -key.step, key.step)
        return steps.mul_(torch.from_numpy(sizes[:, None]).to(steps, non_blocking=True))

    def train(self, *rows: Tensor, **settings: Any) -> Any:
        """On a network, gradient steps for each agent. docs/pbt.md has a use of it."""
        self._draws += 1
        keys = [(self._key.seed + self._draws, int(place)) for place in self._places]
        return self._trainer().train(keys, *rows, **settings)

    def _draw(self, kind: str, ids: np.ndarray) -> Tensor:
        self._draws += 1
        return self._table.draw(kind, self._key.seed + self._draws, ids, self.width)


def sample(rows: Rows, centre: Tensor) -> Tensor:
    """The move of `Population.sample`."""
    return centre + rows.noise()
