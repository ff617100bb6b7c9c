"""Random draws that depend on what they are for, never on where an agent lives.

A row of draws is a window into a table that every actor builds from the seed. The window's offset
is a hash of the move and the agent, so drawing costs one memory copy.
"""

import math
from functools import lru_cache
from typing import Literal

import numpy as np
import torch
from torch import Tensor

NoiseKind = Literal["gaussian", "uniform", "levy"]

OFFSETS = 1 << 20
USUAL_WIDTH = 1 << 14
LEVY_BETA = 1.5


def generator(seed: int, *purpose: int | str) -> np.random.Generator:
    """The generator for one purpose, such as `(seed, "rules", generation)`."""
    words = [int.from_bytes(p.encode()) if isinstance(p, str) else p for p in purpose]
    return np.random.default_rng([seed, *words])


def subseed(seed: int, *purpose: int | str) -> int:
    """A 32-bit seed for code that takes no generator."""
    return int(generator(seed, *purpose).integers(1 << 32))


def mantegna_sigma(beta: float) -> float:
    """The spread of the numerator in Mantegna's method."""
    top = math.gamma(1 + beta) * math.sin(math.pi * beta / 2)
    bottom = math.gamma((1 + beta) / 2) * beta * 2 ** ((beta - 1) / 2)
    return float((top / bottom) ** (1 / beta))


def _offsets(key: int, ids: np.ndarray) -> np.ndarray:
    """SplitMix64's output for each id, reduced to a table offset."""
    z = ids.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key % (1 << 64))
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((z ^ (z >> np.uint64(31))) % np.uint64(OFFSETS)).astype(np.int64)


class NoiseTable:
    """One actor's copy of the run's random numbers."""

    def __init__(self, seed: int, device: torch.device, dtype: torch.dtype) -> None:
        self.seed, self.device, self.dtype = seed, device, dtype
        self._tables: dict[str, Tensor] = {}

    def draw(self, kind: str, key: int, ids: np.ndarray, width: int) -> Tensor:
        """`[len(ids), width]` draws: "flat" on [0, 1), "gaussian" or "levy"."""
        table = self._tables.get(kind)
        if table is None or len(table) < OFFSETS + width:
            # A longer table starts with the shorter one, so growing changes no draw.
            generate = _remembered if width <= USUAL_WIDTH else _generate
            values = generate(self.seed, kind, OFFSETS + max(width, USUAL_WIDTH))
            table = self._tables[kind] = torch.from_numpy(values).to(self.device, self.dtype)
        starts = torch.from_numpy(_offsets(key, ids)).to(self.device, non_blocking=True)
        return table.unfold(0, width, 1).index_select(0, starts)


def _generate(seed: int, kind: str, count: int) -> np.ndarray:
    rng = generator(seed, "table", kind)
    if kind == "flat":
        return rng.random(count, np.float32)
    if kind == "gaussian":
        return rng.standard_normal(count, np.float32)
    divisor = generator(seed, "table", "divisor").standard_normal(count)
    top = mantegna_sigma(LEVY_BETA) * rng.standard_normal(count)
    return top / np.abs(divisor) ** (1 / LEVY_BETA)


_remembered = lru_cache(maxsize=4)(_generate)
"""For tables of the usual size, which would otherwise be much of a short run's time."""
