"""Small jobs for an algorithm, run by the real coordinator and shards in this process."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from distopt.algorithms import Algorithm
from distopt.api.minimize import function_job
from distopt.api.prepare import prepare
from distopt.api.settings import Settings
from distopt.engine import snapshot
from distopt.engine.coordinator import Coordinator
from distopt.engine.job import Job
from distopt.functions import bowl
from distopt.population.rng import generator
from distopt.population.workers import WorkerContext
from distopt.report import Report
from distopt.runs.trees import dumps, loads
from distopt.runtime.local import LocalExecutor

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


class Harness:
    """A job, with its agents dealt to any number of workers."""

    def __init__(self, job: Job[Any], workers: int = 1) -> None:
        self.job, self.reports = job, list[Report]()
        threads = torch.get_num_threads()
        contexts = [WorkerContext(rank, threads=threads) for rank in range(workers)]
        self.executor = LocalExecutor(contexts, job.make_worker, job.make_coordinator)
        self.coordinator: Coordinator = self.executor.objects[-1]

    def step(self) -> bool:
        """One generation. Returns whether the run goes on."""
        step = self.coordinator.advance(0)
        self.reports += step.reports
        return not step.stopped_by

    def resumed(self) -> "Harness":
        """A new harness that knows only what a checkpoint of this one holds."""
        saved = {name: dumps(part, name) for name, part in snapshot.parts(self.executor)}
        new = Harness(self.job, len(self.executor.workers))
        snapshot.restore(new.executor, list(saved), lambda name: loads(saved[name]))
        new.reports = list(self.reports)
        return new

    def run(self) -> "Harness":
        """Go on to the end of the budget."""
        while self.step():
            pass
        self.coordinator.finish()
        return self

    @property
    def loss(self) -> float:
        """A function's lowest value so far, or a network's lowest validation loss."""
        return self.coordinator.meter.best.loss

    def trace(self) -> list[float]:
        """Each generation's count and losses, and then the result."""
        lines = [(r.evaluations, r.best, r.median, r.worst) for r in self.reports]
        return [figure or 0.0 for line in lines for figure in line] + [self.loss]
