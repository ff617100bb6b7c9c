"""The coordinator: it runs an algorithm's generations on its workers, within a budget."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from distopt.engine.schedule import LOST_GENERATIONS, Schedule
from distopt.errors import RunError
from distopt.population.handle import BudgetSpent, Ledger, Population
from distopt.population.workers import WorkerGroup
from distopt.report import Report, sign

ANSWER = "answer"
"""The one-row slot from which a population of another size can start."""
IDLE_GENERATIONS = 1000
DIVERSITY_EVERY = 7
DIVERSITY_AGENTS = 8
_COUNTERS = "generation width age evaluations finite_evaluations record progress".split()


@dataclass
class StepResult:
    """Some generations, and what the driver is to do next."""

    reports: list[Report]
    stopped_by: str | None = None
    save: bool = False
    """The next generation may run out of evaluations, so this is the place to resume from."""
    partial: bool = False
    """The last generation did, so this is not."""


class Coordinator:
    """It knows losses, ranks, distances and ages. The rows stay with the workers."""

    def __init__(self, schedule: Schedule, size: int, seed: int, workers: WorkerGroup) -> None:
        self.schedule = copy.deepcopy(schedule)  # a job can be run again after a fault
        self.algorithm, self.budget = self.schedule.algorithm, schedule.budget
        self.pop = Population(workers, size, seed, self.algorithm.noise, self.algorithm.mirror)
        self.pop.allowance = self.budget.evaluations
        self.meter = self.schedule.meter
        self.costliest = 3 * size  # evaluations in one generation
        self.lost = self.idle = 0
        self._warned = False
        self._sketches: list[tuple[Report, Callable[[], np.ndarray]]] = []

    def advance(self, seconds: float) -> StepResult:
        """Run at least one generation unless the run is over, and go on for about `seconds`."""
        began, step = time.monotonic(), StepResult([])
        self.meter.start()
        while not (reason := self.meter.stopped_by()):
            if step.reports and time.monotonic() - began >= seconds:
                break
            room = (self.budget.evaluations or math.inf) - self.pop.evaluations
            if room < 2 * self.costliest and self.pop.generation and not self._warned:
                step.save = self._warned = True
                break
            step.partial = not self._generation()
            step.reports.append(self.meter.last)
        step.stopped_by = reason
        self.pop.dispatcher.flush()
        for report, sketch in self._sketches:
            report.diversity = float(np.sqrt(sketch().var(0).sum()))
        self._sketches.clear()
        return step

    def last_report(self) -> Report:
        return self.meter.last

    def finish(self) -> Report:
        """Settle on the result. Returns the last generation's report, with what that added."""
        if self.pop.evaluations and not self.pop.finite_evaluations:
            raise self._all_lost()
        report, began = replace(self.meter.last), time.monotonic()
        self.pop.allowance = None
        self.schedule.finish(self.pop, report)
        self.pop.dispatcher.flush()
        if report.gradient_steps > self.meter.last.gradient_steps:
            report.seconds += time.monotonic() - began
        return report

    def findings(self) -> dict[str, Any]:
        started = self.algorithm.home in self.pop.ledgers
        return self.algorithm.findings(self.pop) if started else {}

    def state(self) -> dict[str, Any]:
        """All that a checkpoint needs from here. The workers are idle afterwards."""
        pop = self.pop
        if self.algorithm.home in pop.ledgers:
            pop.keep(ANSWER, self.algorithm.answer(pop))
        pop.dispatcher.flush()
        return {
            "size": pop.size,
            "counters": {name: getattr(pop, name) for name in _COUNTERS},
            "algorithm": pop.state,
            "ledgers": {slot: asdict(ledger) for slot, ledger in pop.ledgers.items()},
            "course": self.schedule.save(),
            **self.meter.state(),
            "strikes": (self.lost, self.idle, self.costliest),
        }

    def restore(self, state: dict[str, Any]) -> list[str]:
        """Take up a checkpoint. Returns the slots whose rows the driver is to load."""
        pop, same = self.pop, state["size"] == self.pop.size
        pop.reset(state["counters"]["width"])
        for name, value in state["counters"].items():
            setattr(pop, name, value)
        pop.state = state["algorithm"] if same else {}
        for slot, ledger in state["ledgers"].items():
            if same or slot == ANSWER:
                pop.declare(slot, rows=len(ledger["losses"]))
                pop.ledgers[slot] = Ledger(**ledger)
        self.schedule.restore(state["course"])
        self.meter.restore(state)
        self.lost, self.idle, costliest = state["strikes"]
        self.costliest = max(self.costliest, costliest)
        pop.dispatcher.flush()
        return list(pop.ledgers)

    def adjust(self, resized: bool, new_data: bool) -> None:
        """After `restore` and the rows: take in what has changed since the checkpoint."""
        if resized and ANSWER in self.pop.ledgers:
            self.schedule.resize(self.pop, self.pop.borrow(ANSWER, 0))
        if new_data:
            self.schedule.forget_losses(self.pop)
        self.pop.dispatcher.flush()

    def _generation(self) -> bool:
        """Returns whether the evaluations lasted to its end."""
        pop, algorithm, began = self.pop, self.algorithm, self.pop.evaluations
        pop.begin(pop.generation + 1)
        last = self.meter.last
        pop.progress = last.progress
        report = Report(pop.generation, began, last.gradient_steps, examples=last.examples)
        complete = True
        try:
            self.schedule.before(pop, report)
            algorithm.advance(pop)
        except BudgetSpent:
            complete = False
        pop.age += 1
        self._describe(report)
        self._watch(report, pop.evaluations - began)
        if complete:
            self.schedule.after(pop, report)
        report.actor_seconds, pop.dispatcher.busy = pop.dispatcher.busy, [0.0] * pop.dispatcher.size
        self.meter.record(report)
        return complete

    def _describe(self, report: Report) -> None:
        pop, home = self.pop, self.algorithm.home
        report.evaluations, report.seconds = pop.evaluations, self.meter.seconds()
        report.exploration, report.intensification = pop.exploration, pop.intensification
        report.step, report.extra = pop.step, pop.extra
        if home not in pop.ledgers:
            return
        losses = pop.standing(home)
        losses = np.sort(losses[np.isfinite(losses)]) * sign(self.schedule.maximize)
        if len(losses):
            report.best, report.median, report.worst = losses[[0, len(losses) // 2, -1]].tolist()
        if pop.generation % DIVERSITY_EVERY == 1 and pop.size > 1:
            some = np.linspace(0, pop.size - 1, min(pop.size, DIVERSITY_AGENTS)).astype(int)
            self._sketches.append((report, pop.sketch_later(home, some)))

    def _watch(self, report: Report, evaluations: int) -> None:
        self.costliest = max(self.costliest, evaluations)
        # A function keeps its best point, and until it has one it may yet be finite elsewhere.
        hopeful = self.pop.record is not None and self.pop.evaluations > 0
        self.lost = 0 if hopeful or report.best is not None else self.lost + 1
        self.idle = 0 if evaluations else self.idle + 1
        if self.lost >= LOST_GENERATIONS:
            raise self._all_lost()
        if self.idle >= IDLE_GENERATIONS:
            raise RunError(f"The algorithm has moved no agent for {self.idle} generations.")

    def _all_lost(self) -> RunError:
        if not self.pop.evaluations:
            return RunError(f"The algorithm never scores its slot {self.algorithm.home!r}.")
        if self.pop.record is not None:
            return RunError(
                f"The function was NaN or infinite at all {self.pop.evaluations:,} points. "
                "Check it, or narrow the bounds to where it is finite."
            )
        return RunError(
            f"Every agent's loss is NaN or infinite in generation {self.pop.generation}. "
            "Check the loss and the data, or take a smaller algorithm.step."
        )
