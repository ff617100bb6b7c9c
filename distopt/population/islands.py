"""How a run's agents are divided into islands, which may depend on how many workers it gets."""

import math
from dataclasses import dataclass

from distopt.population.workers import deal

FRICTION = 0.04
"""What each further island loses to the merge, fitted to benchmarks/islands.py."""


def expected_gain(islands: int) -> float:
    """How many times fewer generations they need than one island of the same size."""
    return islands / (1 + FRICTION * (islands - 1))


@dataclass(frozen=True)
class IslandPlan:
    """By default, one island."""

    most: int = 1
    follows_workers: bool = False
    """Whether there is an island for each worker, up to `most`. Otherwise there are `most`."""
    each_has_population: bool = False
    """Whether the population is that of each island. Otherwise it is their total."""

    def count(self, workers: int) -> int:
        return min(self.most, workers) if self.follows_workers else self.most

    def sizes(self, population: int, workers: int) -> list[int]:
        """The agents of each island."""
        count = self.count(workers)
        if self.each_has_population:
            return [population] * count
        return [len(agents) for agents in deal(population, count)]

    def fullest(self, population: int, workers: int) -> int:
        """The most agents that one of the workers has."""
        sizes = self.sizes(population, workers)
        if len(sizes) >= workers:
            return max(sum(sizes[at] for at in own) for own in deal(len(sizes), workers))
        return math.ceil(max(sizes) / (workers // len(sizes)))
