"""Small jobs for an algorithm, run by the real coordinator and shards in this process."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from distopt.algorithms import Algorithm
from distopt.api.minimize import function_job
from distopt.api.prepare import prepare
from distopt.api.settings import Settings
from distopt.engine import snapshot
from distopt.engine.coordinator import Coordinator
from distopt.engine.job import Job, make_coordinator, make_shard
from distopt.functions import bowl
from distopt.population.rng import generator
from distopt.population.workers import LocalWorkerGroup, WorkerContext
from distopt.report import Report
from distopt.runs.trees import dumps, loads

BOWL = bowl(8)


def bowl_job(algorithm: Algorithm, f: Callable[[Tensor], Tensor] = BOWL, **settings: Any) -> Job:
    return function_job(f, BOWL.bounds(), {"algorithm": algorithm, **settings})


def network_job(algorithm: Algorithm, **settings: Any) -> Job:
    """Three classes of points, which fit in one batch, and a network of 67 weights."""
    rng = generator(0, "check")
    x = torch.from_numpy(rng.standard_normal((192, 4))).float()
    y = x[:, :3].argmax(1)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    usual: dict[str, Any] = {
        "algorithm": algorithm,
        "population": max(7, algorithm.smallest),
        "refiner": algorithm.refiner and {"optimizer": algorithm.refiner, "steps": 2, "lr": 0.05},
        "evaluator": "loop",
        "actors": 0,
        "device": "cpu",
    }
    data: dict[str, Any] = {"model": model, "data": (x[:128], y[:128]), "val": (x[128:], y[128:])}
    return prepare(Settings(**data | usual | settings)).job


@dataclass
class Saved:
    """A checkpoint in memory, in the format that it has on disk."""

    parts: dict[str, bytes]
    names: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.names = list(self.parts)

    def read(self, name: str) -> Any:
        return loads(self.parts[name])


class Harness:
    """A job, with its agents dealt to any number of workers."""

    def __init__(self, job: Job, workers: int = 1) -> None:
        self.job, self.reports = job, list[Report]()
        self.shards = [make_shard(job.cargo, WorkerContext(index)) for index in range(workers)]
        self.coordinator: Coordinator = make_coordinator(job.search, LocalWorkerGroup(self.shards))

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self.coordinator, method)(*args)

    def call_worker(self, index: int, method: str, *args: Any) -> Any:
        return getattr(self.shards[index], method)(*args)

    def step(self) -> bool:
        """One generation. Returns whether the run goes on."""
        stretch = self.coordinator.advance(0)
        self.reports += stretch.reports
        return not stretch.stopped_by

    def resumed(self) -> "Harness":
        """A new rig that knows only what a checkpoint of this one holds."""
        workers = len(self.shards)
        parts = snapshot.parts(self, workers, {})
        saved: Any = Saved({name: dumps(part, name) for name, part in parts})
        rig = Harness(self.job, workers)
        snapshot.restore(rig, workers, self.job.search.population, saved)
        rig.reports = list(self.reports)
        return rig

    def run(self) -> "Harness":
        """Go on to the end of the budget."""
        while self.step():
            pass
        self.coordinator.finish()
        return self

    @property
    def loss(self) -> float:
        """A function's lowest value so far, or a network's lowest validation loss."""
        return self.coordinator.course.standing.loss

    def trace(self) -> list[float]:
        """Each generation's count and losses, and then the result."""
        lines = [(r.evaluations, r.best, r.median, r.worst) for r in self.reports]
        return [figure or 0.0 for line in lines for figure in line] + [self.loss]
