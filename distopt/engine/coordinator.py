"""The coordinator: it runs an algorithm's generations on its workers, within a budget."""

import copy
import math
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from distopt.engine.hosting import Islands
from distopt.engine.island import ANSWER, Island
from distopt.engine.schedule import LOST_GENERATIONS, Schedule
from distopt.errors import RunError
from distopt.population.workers import WorkerGroup
from distopt.report import Report

IDLE_GENERATIONS = 1000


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
    """Of one island. `blocks.root` has that of several."""

    def __init__(self, schedule: Schedule, size: int, seed: int, workers: WorkerGroup) -> None:
        self.schedule = copy.deepcopy(schedule)  # a job can be run again after a fault
        self.algorithm, self.budget = self.schedule.algorithm, schedule.budget
        self.island = Island(self.algorithm, size, seed, schedule.maximize, workers)
        self.pop, self.sizes = self.island.pop, [size]
        self.pop.allowance = self.budget.evaluations
        self.meter = self.schedule.meter
        self.costliest = 3 * size  # evaluations in one generation
        self.lost = self.idle = 0
        self.islands: Islands[Any] | None = None
        """Several, which a root leads."""
        self._warned = False
        self._pending: list[Any] = []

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
            reports, complete = self._generations(single=not seconds)
            step.reports += reports
            if not complete:
                reason, step.partial = self.meter.stopped_by() or "evaluations", True
                break
        step.stopped_by = reason
        self.island.settle()
        return step

    def division(self) -> list[int]:
        """The agents of each island."""
        return self.sizes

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
        if report.examples > self.meter.last.examples:  # the refiner has had a last turn
            report.seconds += time.monotonic() - began
        return report

    def findings(self) -> dict[str, Any]:
        return self._findings()

    def state(self) -> dict[str, Any]:
        """All that a checkpoint needs from here. The workers are idle afterwards."""
        if self.island.started:
            self.pop.keep(ANSWER, self.algorithm.answer(self.pop))
        self.pop.dispatcher.flush()
        return self.island.state() | {
            "sizes": self.sizes,
            "course": self.schedule.save(),
            **self.meter.state(),
            "strikes": (self.lost, self.idle, self.costliest),
            **self._islands_state(),
        }

    def island_rows(self, at: int) -> dict[str, Any]:
        """Of one of several. A single island's rows do not pass through its coordinator."""
        assert self.islands
        return self.islands.call({at: Island.rows})[0]

    def load_island(self, at: int, rows: dict[str, Any]) -> None:
        assert self.islands
        self.islands.call({at: partial(Island.load, rows=rows)})

    def restore(self, state: dict[str, Any]) -> tuple[list[str], bool]:
        """Take up a checkpoint.

        Returns the slots whose rows the driver is to load, and whether the islands are the same.
        """
        same = state.get("sizes", [state["size"]]) == self.sizes
        self.island.restore(state, same)
        self.schedule.restore(state["course"])
        self.meter.restore(state)
        self.lost, self.idle, costliest = state["strikes"]
        self.costliest = max(self.costliest, costliest)
        self._pending = state.get("pending", [])
        if same:
            self._restore_islands(state)
        return list(self.pop.ledgers), same

    def adjust(self, resized: bool, new_data: bool) -> None:
        """After `restore` and the rows: take in what has changed since the checkpoint."""
        if resized:
            answer = self.pop.borrow(ANSWER, 0) if ANSWER in self.pop.ledgers else None
            self.schedule.resize(self.pop, answer, self._pending)
        if new_data:
            self.schedule.forget_losses(self.pop)
        self.pop.dispatcher.flush()

    # What the root of several islands does otherwise.

    def _findings(self) -> dict[str, Any]:
        return self.island.findings()

    def _islands_state(self) -> dict[str, Any]:
        return {}

    def _restore_islands(self, state: dict[str, Any]) -> None:
        """Take up what `_islands_state` gave."""

    def _generations(self, single: bool) -> tuple[list[Report], bool]:
        """One, or unless `single` perhaps a few. Also whether the evaluations lasted."""
        report = self._next_report()
        set_up = partial(self.schedule.before, self.pop, report)
        complete = self.island.generation(report, self.meter.last.progress, set_up)
        self._end_generation(report, complete)
        return [report], complete

    # What both do.

    def _next_report(self) -> Report:
        last = self.meter.last
        return Report(last.generation + 1, 0, last.gradient_steps, examples=last.examples)

    def _end_generation(self, report: Report, complete: bool) -> None:
        report.evaluations, report.seconds = self.pop.evaluations, self.meter.seconds()
        self._watch(report, report.evaluations - self.meter.last.evaluations)
        if complete:
            self.schedule.after(self.pop, report)
        report.actor_seconds = self.pop.dispatcher.take_busy()
        self.meter.record(report)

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
