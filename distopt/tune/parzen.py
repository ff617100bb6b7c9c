"""Nudging a proposed trial toward the points that have done well.

A swarm learns little from tens of trials, since each agent remembers one point. The sampler looks
at all of them, one parameter at a time, as Bergstra's tree-structured Parzen estimator does.
"""

import math

import numpy as np

from distopt.tune.space import Choice, Codes, Space

STARTUP_TRIALS = 6
"""Trials that must have ended before there is anything to go by."""
NEIGHBOURS = 48
SPREAD = 0.5
"""Their spread around the proposal, where a parameter's range is 2."""
GOOD_SHARE, MAX_GOOD, MAX_OTHERS = 0.15, 25, 500


def features(space: Space, row: np.ndarray) -> np.ndarray:
    """A row, with NaN for parameters that do not exist and a choice's number for a choice."""
    codes = dict(space.decode(row.tolist()))
    return np.array(
        [
            math.nan if name not in codes else codes[name] if isinstance(kind, Choice) else x
            for (name, kind), x in zip(space.parameters.items(), row, strict=True)
        ]
    )


class ParzenSampler:
    """Made from the `[n, d]` features of finished trials, and their losses."""

    def __init__(self, space: Space, points: np.ndarray, losses: np.ndarray) -> None:
        self.space = space
        kinds = space.parameters.values()
        self.options = np.array([len(k.values) if isinstance(k, Choice) else 0 for k in kinds])
        order = np.argsort(losses, kind="stable")
        count = min(max(2, math.ceil(GOOD_SHARE * len(order))), MAX_GOOD)
        self.good = points[order[:count]]
        self.others = points[np.sort(order[count:])[-MAX_OTHERS:]]
        self.sigma = min(0.4, 1.2 / math.sqrt(len(order)))

    def nudge(self, rows: np.ndarray, rng: np.random.Generator, taken: set[Codes]) -> None:
        """Move each row to its most promising neighbour whose trial is not `taken`, and take it."""
        for row in rows:
            near = self.neighbours(row, rng)
            row[:] = next((it for it in near if self.space.decode(it.tolist()) not in taken), row)
            taken.add(self.space.decode(row.tolist()))

    def neighbours(self, row: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The row and others around it, the most promising first."""
        step = SPREAD * rng.random((NEIGHBOURS, 1)) ** 0.5 * rng.normal(size=(NEIGHBOURS, len(row)))
        rows = np.vstack([row, 1 - np.abs((row + step + 1) % 4 - 2)])  # reflected at the bounds
        points = np.array([features(self.space, each) for each in rows])
        odds = np.log(self._density(points, self.good) / self._density(points, self.others))
        return rows[np.argsort(-np.where(np.isnan(points), 0, odds).sum(1), kind="stable")]

    def _density(self, points: np.ndarray, known: np.ndarray) -> np.ndarray:
        """`[len(points), d]`, as a multiple of the uniform density, which counts as one trial."""
        apart = points[:, None] - known
        bells = np.exp(-0.5 * (apart / self.sigma) ** 2) * math.sqrt(2 / math.pi) / self.sigma
        kernels = np.where(self.options > 0, (apart == 0) * self.options, bells)
        return (1 + np.nansum(kernels, 1)) / (1 + np.isfinite(known).sum(0))
