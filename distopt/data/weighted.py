"""Examples that are drawn with unequal chances, as a `WeightedRandomSampler` asks."""

from collections.abc import Iterator
from typing import Self

import numpy as np
import torch

from distopt.data.batch import Batch
from distopt.data.source import IndexedSource, Source
from distopt.errors import InputError


class WeightedSource(Source):
    """Draws from `source` with replacement."""

    size: int

    def __init__(self, source: IndexedSource, weights: np.ndarray) -> None:
        if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
            raise InputError(
                "The sampler's weights must be finite and not negative, and some training "
                "example's must be above 0."
            )
        self.source, self.weights, self.size = source, weights, source.size
        self._edges = np.cumsum(weights)
        self._edges /= self._edges[-1]

    def batch(self, seed: int, start: int, count: int) -> Batch:
        return self.source.serve(self._draw, seed, start, count)

    def chunks(self, count: int) -> Iterator[Batch]:
        rows = self._spread(self.size)
        for start in range(0, self.size, count):
            yield self.source.take(rows[start : start + count], (start,))

    def head(self, count: int) -> Source:
        return self if count >= self.size else self.source.subset(self._spread(count))

    def split(self, held: np.ndarray) -> tuple[Source, Source]:
        train, val = self.source.split(held)
        return WeightedSource(train, self.weights[~held]), val

    @property
    def nbytes(self) -> int:
        return self.source.nbytes

    def to(self, device: torch.device | str) -> Self:
        moved = super().to(device)
        moved.source = self.source.to(device)
        return moved

    def _draw(self, seed: int, start: int, count: int) -> np.ndarray:
        bits = np.random.PCG64([seed % 2**64, 4])
        bits.advance(start)
        chances = np.random.Generator(bits).random(min(count, self.size))
        return self._edges.searchsorted(chances, side="right")

    def _spread(self, count: int) -> np.ndarray:
        """`count` rows, each about as often as its weight says."""
        return self._edges.searchsorted((np.arange(count) + 0.5) / count, side="right")
