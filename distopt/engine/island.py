"""An island: an algorithm with the agents that it leads."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np

from distopt.algorithms import Algorithm
from distopt.population.handle import BudgetSpent, Ledger, Population
from distopt.population.shard import Shard
from distopt.population.workers import WorkerGroup
from distopt.report import Report, sign

ANSWER = "answer"
"""The one-row slot from which a population of another size can start."""
DIVERSITY_EVERY = 7
DIVERSITY_AGENTS = 8
_COUNTERS = "generation width age evaluations finite_evaluations record progress".split()


class Island:
    """It knows losses, ranks, distances and ages. The rows stay with the workers."""

    def __init__(
        self, algorithm: Algorithm, size: int, seed: int, maximize: bool, workers: WorkerGroup
    ) -> None:
        self.algorithm, self.maximize = algorithm, maximize
        self.pop = Population(workers, size, seed, algorithm.noise, algorithm.mirror)
        self._sketches: list[tuple[Report, Callable[[], np.ndarray]]] = []

    @property
    def started(self) -> bool:
        return self.algorithm.home in self.pop.ledgers

    def generation(self, report: Report, progress: float, set_up: Callable[[], None]) -> bool:
        """Run the report's generation, and describe it there.

        Returns whether the evaluations lasted to its end.
        """
        pop, complete = self.pop, True
        pop.begin(report.generation)
        pop.progress = progress
        try:
            set_up()
            self.algorithm.advance(pop)
        except BudgetSpent:
            complete = False
        pop.age += 1
        self._describe(report)
        return complete

    def settle(self) -> None:
        """Wait for the workers, and add what they were still measuring to the reports."""
        self.pop.dispatcher.flush()
        for report, sketch in self._sketches:
            report.diversity = float(np.sqrt(sketch().var(0).sum()))
        self._sketches.clear()

    def findings(self) -> dict[str, Any]:
        return self.algorithm.findings(self.pop) if self.started else {}

    def state(self) -> dict[str, Any]:
        """All but the rows."""
        pop = self.pop
        return {
            "size": pop.size,
            "counters": {name: getattr(pop, name) for name in _COUNTERS},
            "algorithm": pop.state,
            "ledgers": {slot: asdict(ledger) for slot, ledger in pop.ledgers.items()},
        }

    def restore(self, state: dict[str, Any], same: bool = True) -> None:
        """Unless the agents are the `same`, only the counters and the answer are taken up."""
        pop = self.pop
        pop.reset(state["counters"]["width"])
        for name, value in state["counters"].items():
            setattr(pop, name, value)
        pop.state = state["algorithm"] if same else {}
        for slot, ledger in state["ledgers"].items():
            if same or slot == ANSWER:
                pop.declare(slot, rows=len(ledger["losses"]))
                pop.ledgers[slot] = Ledger(**ledger)
        pop.dispatcher.flush()

    def rows(self) -> dict[str, np.ndarray]:
        """Every slot, for a checkpoint within a stint."""
        dispatcher = self.pop.dispatcher
        parts = {
            slot: [
                dispatcher.queue(rank, Shard.dump, slot, agents)
                for rank, agents in dispatcher.split(np.arange(len(ledger.losses)))
            ]
            for slot, ledger in self.pop.ledgers.items()
        }
        dispatcher.flush()
        return {slot: np.concatenate([it.value for it in own]) for slot, own in parts.items()}

    def load(self, rows: dict[str, Any]) -> None:
        dispatcher = self.pop.dispatcher
        for slot, values in rows.items():
            for rank, agents in dispatcher.split(np.arange(len(values))):
                dispatcher.queue(rank, Shard.load, slot, agents, values[agents])
        dispatcher.flush()

    def expire(self) -> None:
        self.pop.expire()

    def _describe(self, report: Report) -> None:
        pop, home = self.pop, self.algorithm.home
        report.evaluations = pop.evaluations
        report.exploration, report.intensification = pop.exploration, pop.intensification
        report.step, report.extra = pop.step, pop.extra
        if not self.started:
            return
        losses = pop.standing(home)
        losses = np.sort(losses[np.isfinite(losses)]) * sign(self.maximize)
        if len(losses):
            report.best, report.median, report.worst = losses[[0, len(losses) // 2, -1]].tolist()
        if pop.generation % DIVERSITY_EVERY == 1 and (rows := len(pop.ledgers[home].losses)) > 1:
            some = np.linspace(0, rows - 1, min(rows, DIVERSITY_AGENTS)).astype(int)
            self._sketches.append((report, pop.sketch_later(home, some)))
