"""When a run stops."""

from dataclasses import dataclass

from distopt.report import Report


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
        totals = {
            "generations": report.generation,
            "evaluations": report.evaluations,
            "examples": report.examples,
            "seconds": report.seconds,
        }
        return {
            name: used / limit for name, used in totals.items() if (limit := getattr(self, name))
        }

    def judge(self, best: float, idle: int) -> str | None:
        """The stop, if any, for a best loss that has stood for `idle` generations."""
        if self.target is not None and best <= self.target:
            return "target"
        if self.patience is not None and idle >= self.patience:
            return "patience"
        return None


@dataclass(frozen=True)
class Anchor:
    """Where the schedules stood when the budget was last changed, so that they go on from there."""

    progress: float = 0.0
    share: float = 0.0
    """Of the new budget, what had been spent by then."""

    def progress_at(self, share: float) -> float:
        if share >= 1:
            return 1.0
        return self.progress + (1 - self.progress) * (share - self.share) / (1 - self.share)
