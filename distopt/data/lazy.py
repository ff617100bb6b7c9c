"""Numbered examples that are read when a batch needs them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
import torch

from distopt.data.batch import Batch
from distopt.data.examples import Examples
from distopt.data.prefetch import Prefetcher, reading
from distopt.data.prepare import to_batch
from distopt.data.schema import Schema
from distopt.data.seeding import Generators
from distopt.data.source import Draw, IndexedSource

Fetch = Callable[[np.ndarray, tuple[int, ...]], Examples]
"""Reads rows. The key seeds any random draws that it makes in other processes."""
PROBE = 32
"""Examples read to learn a data set's shapes and types."""


def probe_rows(size: int) -> np.ndarray:
    """Rows from all over a data set."""
    return np.linspace(0, size - 1, min(size, PROBE)).astype(np.int64)


def lazily(probe: Examples, fetch: Fetch, rows: np.ndarray, random: bool = False) -> Examples:
    """`probe`, standing for the examples that `fetch` reads."""
    return replace(
        probe, lazy=partial(LazySource, fetch, rows, random, probe.names), count=len(rows)
    )


class LazySource(IndexedSource):
    """The `rows` that `fetch` reads. A `random` fetch draws from the global generators."""

    def __init__(
        self,
        fetch: Fetch,
        rows: np.ndarray,
        random: bool,
        names: tuple[str, ...] | None,
        schema: Schema,
    ) -> None:
        self.fetch, self.rows, self.random = fetch, rows, random
        self.names, self.schema = names, schema
        self.size = len(rows)
        self._prefetcher = Prefetcher()

    def serve(self, draw: Draw, seed: int, start: int, count: int) -> Batch:
        # The global generators belong to every thread, so random transforms cannot run ahead.
        if self.random:
            return super().serve(draw, seed, start, count)
        return self._prefetcher.get(partial(super().serve, draw), seed, start, count)

    def chunks(self, count: int) -> Iterator[Batch]:
        if self.schema.padded:  # all are padded alike, so that they can be scored together
            return next(super().chunks(self.size)).split(count)
        return super().chunks(count)

    def take(self, rows: np.ndarray, key: tuple[int, ...]) -> Batch:
        with reading(), Generators(*key).active(self.random):
            examples = self.fetch(self.rows[rows], key)
        return to_batch(replace(examples, names=self.names), self.schema).to(self.device)

    def subset(self, rows: np.ndarray) -> "LazySource":
        chosen = LazySource(self.fetch, self.rows[rows], self.random, self.names, self.schema)
        return chosen.to(self.device)

    def to(self, device: torch.device | str) -> Self:
        moved = super().to(device)
        moved._prefetcher = Prefetcher()
        return moved
