"""Drawing hard examples more often. Their losses are weighted back, so the mean is unchanged.

Candidates differ little on an example that the network already has right, so a batch with few of
those tells them apart as well as a larger one.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from distopt.data import Batch, Source
from distopt.data.source import ArraySource
from distopt.devices import upload
from distopt.models import outputs_of
from distopt.objectives import Objective
from distopt.population.rng import generator

FEWEST_EXAMPLES = 8192
"""With less data, a batch is much of it anyway."""
PAIRS, STEP = 4, 0.03
"""Mirrored changes to the outputs, and their size as a share of the outputs' deviation."""
FLOOR = 0.3
"""Added to each example's hardness, as a share of the mean. It bounds the weights."""


class Hardness(NamedTuple):
    """Of consecutive training examples."""

    start: int
    values: np.ndarray


def can_draw(source: Source, objective: Objective) -> bool:
    """It takes examples in memory whose chances are equal, and a smooth loss that is their mean."""
    plain = isinstance(source, ArraySource) and not source.is_weighted
    enough = (source.size or 0) >= FEWEST_EXAMPLES
    return plain and enough and bool(objective.smooth) and objective.is_mean


class HardExamples:
    """The hardness of every training example, as last measured. NaN is not yet measured."""

    def __init__(self, source: Source) -> None:
        assert isinstance(source, ArraySource)
        self.source, self.table = source, np.full(source.size, np.nan, np.float32)
        self._weights: np.ndarray | None = None

    def measure(self, module: nn.Module, objective: Objective, starts: range) -> Hardness:
        """How much each example's loss changes with its outputs, in the chunks that so start."""
        found = [torch.zeros(0, device=self.source.device)]
        for start in starts:
            batch = self.source.take(np.arange(start, min(start + starts.step, self.source.size)))
            outputs = outputs_of(module, batch).float()
            signs = generator(0, "hardness", start).choice([-1, 1], (PAIRS, 1, *outputs.shape[1:]))
            size = STEP * outputs.nan_to_num(0, 0, 0).std(correction=0)
            offsets = size * upload(signs.astype(np.float32), outputs.device)
            terms = objective.terms(outputs + torch.cat([offsets, -offsets]), batch.targets)
            up, down = terms.reshape(2, PAIRS, batch.size, -1).sum(3)
            found.append((up - down).square().mean(0).sqrt() / size)
        return Hardness(starts.start, torch.cat(found).nan_to_num(0, 0, 0).cpu().numpy())

    def update(self, *parts: Hardness) -> None:
        self.table = table = self.table.copy()  # a checkpoint may be writing the old one
        for start, values in parts:
            table[start : start + len(values)] = values
        known, self._weights = table[np.isfinite(table)], None
        if known.any():
            chances = np.nan_to_num(table / known.mean(dtype=float), nan=1.0).astype(float) + FLOOR
            self._sums = np.cumsum(chances) / chances.sum()
            self._weights = (chances.mean() / chances).astype(np.float32)

    def batch(self, seed: int, start: int, count: int) -> tuple[Batch, Tensor | None]:
        """As `Source.batch`, with each example's weight unless all count alike."""
        if self._weights is None or count >= self.source.size:
            return self.source.batch(seed, start, count), None
        # One draw in each equal stretch of the chances, so that few examples come twice.
        rng = generator(seed, "hard examples", start)
        places = (rng.permutation(count) + rng.random(count)) / count
        rows = self._sums.searchsorted(places).clip(max=self.source.size - 1)
        return self.source.take(rows), upload(self._weights[rows], self.source.device)
