"""A population of a few agents with 4 weights, whose random draws are recorded."""

from collections import deque

import numpy as np
import torch
from pytest import approx

from distopt.population.handle import Population
from distopt.population.shard import Shard
from distopt.population.workers import LocalWorkerGroup

STEP = 0.3
GENES = range(4)
CENTRE = (0.3, -0.2, 0.1, 0.4)


def loss(x):
    return sum((k + 1) * (x[k] - CENTRE[k]) ** 2 for k in GENES)


def lowest(rows):
    return min(rows, key=loss)


def distance(a, b):
    return (sum((a[k] - b[k]) ** 2 for k in GENES) / 4) ** 0.5


def close(rows):
    return approx(np.array(rows), rel=1e-9, abs=1e-12)


class Bowl:
    device, dtype, bounded = torch.device("cpu"), torch.float64, False

    def score(self, rows):
        return torch.tensor([loss(row) for row in rows.tolist()], dtype=self.dtype)


class Recorder:
    """Stands in for both a NumPy generator and the actors' tables."""

    device = Bowl.device

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.scalars, self.rows = deque(), deque()

    def __getattr__(self, method):
        def recorded(*args, **keywords):
            values = getattr(self.rng, method)(*args, **keywords)
            self.scalars.append(np.array(values).tolist())
            return values

        return recorded

    def draw(self, kind, key, ids, width):
        shape = (int(ids.max()) + 1, width)
        table = self.rng.random(shape) if kind == "flat" else self.rng.standard_normal(shape)
        self.rows.append((kind, table[ids].tolist()))
        return torch.from_numpy(table[ids])


class Bench:
    """Runs `warm` generations. After `step`, the draws come back in the order they were made."""

    def __init__(self, algorithm, seed, size=3, warm=2, bounded=False):
        self.algorithm, self.draws = algorithm, Recorder(seed)
        self.shard = Shard(Bowl(), seed, exact=False)
        self.shard.noise = self.draws
        self.pop = Population(LocalWorkerGroup([self.shard]), size, seed, algorithm.noise, False)
        self.pop.step, self.pop.bounded, self.pop.rng = STEP, bounded, self.draws
        self.pop.reset(4)
        algorithm.start(self.pop)
        self.agents, self.state = range(size), self.pop.state
        for _ in range(warm):
            self.step()

    def step(self):
        self.pop.dispatcher.flush()
        self.draws.scalars.clear()
        self.draws.rows.clear()
        self.algorithm.advance(self.pop)
        self.pop.age += 1
        self.pop.dispatcher.flush()

    def __getitem__(self, slot):
        self.pop.dispatcher.flush()
        return self.shard.slots[slot].tolist()

    def scalars(self):
        """The next draw from `pop.rng`."""
        return self.draws.scalars.popleft()

    def uniform(self, agents=None):
        """The next `rows.uniform()` of these agents, by agent."""
        return self._rows("flat", agents, 1.0)

    def noise(self, agents=None, kind="gaussian"):
        return self._rows(kind, agents, STEP)

    def _rows(self, kind, agents, size):
        agents = self.agents if agents is None else agents
        if not len(agents):
            return {}
        drawn, rows = self.draws.rows.popleft()
        assert drawn == kind
        return {i: [size * value for value in row] for i, row in zip(agents, rows, strict=True)}
