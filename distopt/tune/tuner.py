"""A search's trials as a problem for the algorithms, and the driver that lends it the actors.

A row is a few numbers and a trial is a whole training run. So the rows stay in the driver's
process, beside the record of trials, and the actors take whichever trial is next.
"""

import copy
import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from distopt.algorithms import Algorithm
from distopt.engine.budget import Budget
from distopt.engine.coordinator import Coordinator
from distopt.engine.driver import Driver, RunOutcome
from distopt.engine.schedule import LOST_GENERATIONS, FunctionSchedule
from distopt.engine.snapshot import Executor
from distopt.errors import InputError, RunError
from distopt.population.handle import BudgetSpent, Population
from distopt.population.rng import generator
from distopt.population.shard import Shard
from distopt.population.workers import WorkerContext
from distopt.report import Report
from distopt.runtime.local import LocalExecutor
from distopt.runtime.placement import wants_gpus
from distopt.runtime.signals import Signals
from distopt.tune.parzen import FEWEST, ParzenSampler, place
from distopt.tune.runner import Outcome
from distopt.tune.settings import TrialSettings
from distopt.tune.space import Codes, Space
from distopt.tune.trials import Key, Trials

if TYPE_CHECKING:
    from distopt.runtime.cluster import Cluster

RESTART_AFTER = 3
"""Generations in a row without a new trial, after which the agents are scattered again."""
EXHAUSTED_AFTER = 150
"""The same, after which the space is taken to hold no new trial."""
_SHORTEST_WAIT, _LONGEST_WAIT = 0.005, 0.2


@dataclass
class TrialProblem:
    """Scores rows by their trials, and runs those that are not on record yet."""

    space: Space
    trials: Trials
    budget: Budget
    signals: Signals
    record: Callable[[int, Codes, Outcome], None]
    stopped_by: str | None = None
    seen: dict[int, np.ndarray] = field(default_factory=dict)
    """The trials that the algorithm has been told of, each as its place and then its signed loss.
    After a rollback, the record has more."""
    idle: int = 0
    """Generations since the last new one; -1 during a generation that has had one."""

    device = torch.device("cpu")
    dtype = torch.float64
    bounded = True

    def use(self, team: Executor, workers: int) -> None:
        """Begin anew, with a team whose problems are benches."""
        self._bench = lambda worker, *call: team.call_worker(worker, "call_problem", *call)
        self._workers = workers
        self.restore({"shared": {"seen": [], "idle": 0, "seconds": 0.0}})

    def score(self, rows: Tensor) -> Tensor:
        keys = [self._key(row) for row in rows.numpy()]
        known = self.trials.by_key
        self._run([key for key in dict.fromkeys(keys) if key not in known])
        for key, row in zip(keys, rows.numpy(), strict=True):
            if (trial := known.get(key)) and trial.number not in self.seen:
                self.seen[trial.number] = np.append(
                    place(self.space, row), self.trials.signed(trial)
                )
                self.idle = -1
        if self.stopped_by:
            raise BudgetSpent
        return torch.tensor([self.trials.signed(known[key]) for key in keys], dtype=self.dtype)

    def nudge(self, rows: np.ndarray, seed: int) -> np.ndarray:
        """For each row, its most promising neighbour that would be a new trial."""
        if len(self.seen) < FEWEST:
            return rows
        seen = np.array(list(self.seen.values()))
        guide = ParzenSampler(self.space, seen[:, :-1], seen[:, -1])
        rng = generator(seed, "guide", len(seen), self.idle + 1)
        taken = {key for key, trial in self.trials.by_key.items() if trial.number in self.seen}
        for row in rows:
            new = (each for each in guide.neighbours(row, rng) if self._key(each) not in taken)
            row[:] = next(new, row)
            taken.add(self._key(row))
        return rows

    def tally(self) -> tuple[int, float]:
        return len(self.seen), min((float(it[-1]) for it in self.seen.values()), default=math.inf)

    def stalls(self) -> bool:
        """At a generation's end: whether the agents are to start afresh."""
        self.idle += 1
        if self.idle >= EXHAUSTED_AFTER:
            self.stopped_by = "space"
        return self.idle > 0 and self.idle % RESTART_AFTER == 0

    def outcome(self) -> None:
        """The record of trials is the outcome."""

    def state(self) -> dict[str, Any]:
        table = np.array([[number, *rest] for number, rest in self.seen.items()])
        shared = {"seen": table, "idle": self.idle}
        return {"shared": shared | {"seconds": time.monotonic() - self._origin}}

    def restore(self, state: dict[str, Any]) -> None:
        shared = state["shared"]
        self.seen, self.idle = {int(row[0]): row[1:] for row in shared["seen"]}, shared["idle"]
        self._origin, self.stopped_by = time.monotonic() - shared["seconds"], None

    def has_trials_of(self, state: dict[str, Any]) -> bool:
        """Whether every trial that the algorithm had been told of is still on record."""
        return {int(row[0]) for row in state["shared"]["seen"]} <= self.trials.numbers

    def release(self) -> None:
        for worker in range(self._workers):
            self._bench(worker, "stop")

    def _key(self, row: np.ndarray) -> Key:
        return tuple(self.space.decode(row.tolist()).items())

    def _run(self, keys: list[Key]) -> None:
        """Hand each trial to the next free actor. Numbers follow the keys' order, not the clock."""
        waiting = deque(zip(self.trials.free_numbers(), map(dict, keys), strict=False))
        running: dict[int, tuple[int, Codes]] = {}
        changed = time.monotonic()
        while running or (waiting and not self.stopped_by):
            if self.signals.number:
                self.stopped_by = "signal"
                return
            pause = min(max((time.monotonic() - changed) / 20, _SHORTEST_WAIT), _LONGEST_WAIT)
            for worker in range(self._workers):
                if worker in running:
                    outcome = self._bench(worker, "wait", pause / len(running))
                elif waiting and self._may_start(len(running)):
                    running[worker] = waiting.popleft()
                    outcome = self._bench(worker, "start", *running[worker])
                else:
                    continue
                if outcome and outcome.error and self.signals.number:
                    break  # the signal may have reached the trial too, so it is left to a resume
                if outcome:
                    self.record(*running.pop(worker), outcome)
                    changed = time.monotonic()

    def _may_start(self, running: int) -> bool:
        budget = self.budget
        if budget.evaluations and len(self.trials) + running >= budget.evaluations:
            self.stopped_by = "evaluations"
        elif budget.seconds and time.monotonic() - self._origin >= budget.seconds:
            self.stopped_by = "seconds"
        return not self.stopped_by


class GuidedShard(Shard):
    """Moves each row to where the guide nudges it before it is scored."""

    problem: TrialProblem

    def score(self, parts: list[tuple[str, np.ndarray]]) -> Tensor:
        for slot, agents in parts:
            rows = np.nan_to_num(self.dump(slot, agents)).clip(-1, 1)
            self.load(slot, agents, self.problem.nudge(rows, self.tables.seed))
        return super().score(parts)


class TrialSchedule(FunctionSchedule):
    """Agents that find no new trial start afresh."""

    def before(self, pop: Population, algorithm: Algorithm, report: Report) -> None:
        pop.allowance = None  # the problem keeps to the budget, since it knows the repeats
        if self.memory.pop("restart", False):
            pop.reset(self.width)
        super().before(pop, algorithm, report)

    def after(self, pop: Population, algorithm: Algorithm, report: Report, budget: Budget) -> None:
        self.memory["restart"] = pop.ask("stalls")

    def finish(self, pop: Population, algorithm: Algorithm, report: Report, budget: Budget) -> None:
        """The record of trials has the result."""


class _Rules(Coordinator):
    """Reports trials in place of rows, also for a generation that was cut short."""

    def _watch(self, report: Report, evaluations: int) -> None:
        pop = self.pop
        report.evaluations, best = pop.ask("tally")
        pop.evaluations = report.evaluations
        self.course.standing.update(best, report.generation)
        if best < math.inf:  # from now on, no run of failures ends the search
            report.validation = {"loss": -best if self.course.maximize else best}
            pop.finite_evaluations = 1
        elif report.generation >= LOST_GENERATIONS:  # unlike points, trials are too dear to go on
            raise self._all_lost()
        super()._watch(report, evaluations)


class TrialDriver(Driver):
    """The job's problem is a `TrialRunner`. A lost team costs only the trials that were running."""

    def __init__(self, problem: TrialProblem, settings: TrialSettings, *driver: Any) -> None:
        super().__init__(*driver)
        self.problem, self.gpu_share = problem, settings.trial_gpus or 1
        self.shard = GuidedShard if settings.guided else Shard
        callbacks = [*self.job.callbacks, lambda _: bool(problem.stopped_by)]
        self.job = replace(self.job, callbacks=callbacks)

    def _persist(self, cluster: "Cluster") -> RunOutcome:
        request, nodes = self.job.request, cluster.nodes()
        cores = max(node.cpus for node in nodes)
        if (request.threads or 1) > cores and not cluster.autoscaling:
            raise InputError(
                f"trial_cpus={request.threads} cannot be met: the largest node has {cores:g} cores."
            )
        if request.actors == "auto" and self.gpu_share < 1 and wants_gpus(nodes, request):
            gpus = max(1, int(sum(node.free_gpus for node in nodes)))
            actors = min(gpus, request.gpus or gpus) * int(1 / self.gpu_share)
            self.job = replace(self.job, request=replace(request, actors=actors))
        return super()._persist(cluster)

    def _lead(self, team: Executor, workers: int, grown: Callable[[], bool]) -> RunOutcome | None:
        self.problem.use(team, workers)
        shard = self.shard(self.problem, self.job.search.seed, exact=False)
        placements = [WorkerContext(threads=torch.get_num_threads())]
        leader = partial(_Rules, copy.deepcopy(self.job.search))
        try:
            with LocalExecutor(placements, None, lambda *_: shard, leader) as rules:
                ending = super()._lead(rules, 1, grown)
        finally:
            with suppress(RunError):  # the processes of a lost actor have ended with it
                self.problem.release()
        return ending and replace(
            ending, actors=workers, stopped_by=self.problem.stopped_by or ending.stopped_by
        )
