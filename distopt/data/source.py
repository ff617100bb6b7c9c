"""Sources of batches: the interface, and the order in which numbered examples are served."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Self

import numpy as np
import torch

from distopt.data.batch import Batch

MEMORY_LIMIT = 2**30
"""Bytes of decoded examples that are kept in memory. Larger data is read as it is needed."""
Draw = Callable[[int, int, int], np.ndarray]
"""The rows of a batch, from its seed, start and count."""


class Source(ABC):
    """Examples that give the same batches in every process that holds a copy."""

    size: int | None
    """The number of examples; None for a stream."""
    device = torch.device("cpu")

    @abstractmethod
    def batch(self, seed: int, start: int, count: int) -> Batch:
        """Examples `start` to `start + count` of an endless stream, shuffled anew each epoch.

        A pure function of its arguments. With `count >= size`, the whole set in order.
        """

    @abstractmethod
    def chunks(self, count: int) -> Iterator[Batch]:
        """One finite, repeatable pass in order."""

    @abstractmethod
    def head(self, count: int) -> "Source":
        """A fixed subset of at most `count` examples."""

    @abstractmethod
    def split(self, held: np.ndarray) -> tuple["Source", "Source"]:
        """Training examples, and those that the mask holds out of them."""

    def is_fixed(self, count: int) -> bool:
        """Whether every batch of `count` examples is the same."""
        return False

    @property
    def nbytes(self) -> int:
        """The bytes that `to` would put on a device."""
        return 0

    def to(self, device: torch.device | str) -> Self:
        """A source whose batches come on `device`."""
        moved = copy.copy(self)
        moved.device = torch.device(device)
        return moved


@lru_cache(maxsize=8)
def shuffled(size: int, *key: int) -> np.ndarray:
    """The permutation of `range(size)` that belongs to `key`."""
    return np.random.default_rng([part % 2**64 for part in key]).permutation(size)


class IndexedSource(Source):
    """Examples that can be fetched by number."""

    size: int

    @abstractmethod
    def take(self, rows: np.ndarray, key: tuple[int, ...]) -> Batch:
        """The examples numbered `rows`. `key` seeds any random transform."""

    @abstractmethod
    def subset(self, rows: np.ndarray) -> "IndexedSource":
        """A source of the examples numbered `rows`."""

    def batch(self, seed: int, start: int, count: int) -> Batch:
        return self.serve(self._draw, seed, start, count)

    def serve(self, draw: Draw, seed: int, start: int, count: int) -> Batch:
        """The batch whose rows `draw` chooses."""
        return self.take(draw(seed, start, count), (seed, start))

    def _draw(self, seed: int, start: int, count: int) -> np.ndarray:
        if count >= self.size:
            return np.arange(self.size)
        epoch, offset = divmod(start, self.size)
        rows = shuffled(self.size, seed, epoch, 1)[offset : offset + count]
        if missing := count - len(rows):
            rows = np.concatenate([rows, shuffled(self.size, seed, epoch + 1, 1)[:missing]])
        return rows

    def chunks(self, count: int) -> Iterator[Batch]:
        for start in range(0, self.size, count):
            yield self.take(np.arange(start, min(start + count, self.size)), (start,))

    def head(self, count: int) -> Source:
        if count >= self.size:
            return self
        return self.subset(np.sort(shuffled(self.size, 0, 0, 2)[:count]))

    def split(self, held: np.ndarray) -> tuple["IndexedSource", Source]:
        return self.subset(np.flatnonzero(~held)), self.subset(np.flatnonzero(held))
