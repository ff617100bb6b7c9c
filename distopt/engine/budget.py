"""When a run stops, and how far it has got."""

import math
import time
from dataclasses import asdict, dataclass
from typing import Any

from distopt.report import Report

_TOTALS = "generation evaluations examples gradient_steps seconds progress".split()


@dataclass(frozen=True)
class Budget:
    """Totals for the whole run, resumed parts included. The first that is reached ends it."""

    generations: int | None = None
    evaluations: int | None = None
    examples: int | None = None
    seconds: float | None = None
    target: float | None = None
    """Signed so that lower is better."""
    patience: int | None = None

    def spent(self, report: Report) -> dict[str, float]:
        """The fraction of each limit that is spent."""
        totals = vars(report) | {"generations": report.generation}
        names = ("generations", "evaluations", "examples", "seconds")
        return {name: totals[name] / limit for name in names if (limit := getattr(self, name))}

    def fraction(self, report: Report) -> float:
        """That of the limit which is nearest."""
        return min(1.0, max(self.spent(report).values(), default=0.0))

    def reached(self, report: Report) -> str | None:
        """The name of a limit that is spent."""
        return next((name for name, spent in self.spent(report).items() if spent >= 1), None)


@dataclass
class BestLoss:
    """The lowest signed loss so far, when it was found, and when it was last challenged."""

    loss: float = math.inf
    generation: int = 0
    judged: int = 0

    def update(self, loss: float, generation: int) -> None:
        self.judged = generation
        if loss < self.loss:
            self.loss, self.generation = loss, generation


class Meter:
    """A run's clock, totals and best loss, held against its budget."""

    def __init__(self, budget: Budget) -> None:
        self.budget, self.last, self.best = budget, Report(), BestLoss()
        # Where `progress` stood when the budget last changed, and what was spent of the new one.
        self._anchor = {"progress": 0.0, "share": 0.0}
        self._origin: float | None = None
        self.least_evaluations = 1
        """That a generation has any use for."""

    def start(self, again: bool = False) -> None:
        """Let the clock run on from the last report, unless it is running and not `again`."""
        if again or self._origin is None:
            self._origin = time.monotonic() - self.last.seconds

    def seconds(self) -> float:
        assert self._origin is not None
        return time.monotonic() - self._origin

    def record(self, report: Report) -> None:
        """Make it the last, with its `seconds` and its `progress` filled in."""
        report.seconds, self.last = self.seconds(), report
        report.progress = self.progress(report)

    def progress(self, report: Report) -> float:
        spent, (then, before) = self.budget.fraction(report), self._anchor.values()
        return then + (1 - then) * (spent - before) / (1 - before) if spent < 1 else 1.0

    def stopped_by(self) -> str | None:
        budget, best = self.budget, self.best
        if budget.target is not None and best.loss <= budget.target:
            return "target"
        if budget.patience is not None and best.judged - best.generation >= budget.patience:
            return "patience"
        left = (budget.evaluations or math.inf) - self.last.evaluations
        spent = self.last.generation and left < self.least_evaluations
        return budget.reached(self.last) or ("evaluations" if spent else None)

    def state(self) -> dict[str, Any]:
        return {
            "totals": {name: getattr(self.last, name) for name in _TOTALS},
            "standing": asdict(self.best),
            "budget": asdict(self.budget),
            "anchor": self._anchor,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.last, self.best = Report(**state["totals"]), BestLoss(**state["standing"])
        self._anchor = state["anchor"]
        if state["budget"] != asdict(self.budget):
            self._anchor = {
                "progress": self.last.progress,
                "share": self.budget.fraction(self.last),
            }
