"""A run, as the driver is given it."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from distopt.data import Data
from distopt.engine.coordinator import Coordinator, Search
from distopt.engine.samples import Sample
from distopt.population.shard import Problem, Shard
from distopt.population.workers import WorkerContext, WorkerGroup
from distopt.report import Report
from distopt.runtime.placement import ResourceRequest


@dataclass(frozen=True)
class WorkerSpec:
    """What each agent actor is built from."""

    problem: Callable[[WorkerContext], Problem]
    seed: int
    exact: bool
    algorithm: type
    """Its moves run in the actors, so its code must reach them."""
    samples: Mapping[int, Sequence[Sample]] = field(default_factory=dict)
    """By seat: what it must read as the driver did."""


@dataclass(frozen=True)
class Job:
    search: Search
    problem: Callable[[WorkerContext], Problem]
    request: ResourceRequest
    """With `actors=0`, the run stays in this process."""
    exact: bool = False
    address: str | None = None
    callbacks: Sequence[Callable[[Report], Any]] = ()
    fingerprint: str = ""
    """Of the data, to tell whether a checkpoint's losses still hold."""
    data: Data | None = None
    """What the problem reads, which must be the same on every host."""

    @property
    def cargo(self) -> WorkerSpec:
        return WorkerSpec(self.problem, self.search.seed, self.exact, type(self.search.algorithm))


def make_shard(cargo: WorkerSpec, seat: WorkerContext) -> Shard:
    for sample in cargo.samples.get(seat.rank, ()):
        sample.verify()
    return Shard(cargo.problem(seat), cargo.seed, cargo.exact)


def make_coordinator(search: Search, crew: WorkerGroup) -> Coordinator:
    return Coordinator(copy.deepcopy(search), crew)  # a job can be run again after a fault
