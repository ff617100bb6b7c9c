"""A comparison's result, worked out from the records of its runs."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from distopt.api.settings import LIMITS
from distopt.comparison import statistics
from distopt.comparison.folder import Run, Study
from distopt.comparison.statistics import TOO_FEW, Friedman, Pair

OVERRUN = 1.1
"""A run that spends more than this multiple of the budget is pointed out."""
FRIEDMAN_SEEDS = 5
"""With fewer, the chi-squared approximation is poor."""
_AVERAGED = "val_loss val_accuracy test_loss test_accuracy examples gradient_steps seconds".split()


@dataclass(frozen=True)
class EntrySummary:
    """One entry over its seeds. Means are of the runs that finished."""

    label: str
    """Its name in the report."""
    runs: int
    """The number of runs that finished."""
    failed: int
    """The number that did not."""
    mean: float | None
    """Of the ranked metric."""
    low: float | None
    """The lower end of the mean's 95% interval, which takes two runs."""
    high: float | None
    """Its upper end."""
    rank: float | None
    """The mean rank over the seeds that all entries have. 1 is the best."""
    means: dict[str, float | None]
    """Losses, accuracies, `examples`, `gradient_steps` and `seconds`."""


@dataclass(frozen=True)
class Comparison:
    """What `compare` returns. `results.json` holds the same."""

    out: str | None
    """The comparison's folder. None with `out=False`."""
    figure: str
    """The metric that is ranked: `test_accuracy`, `test_loss`, `val_accuracy` or `val_loss`."""
    maximize: bool
    """Whether a higher value of it is better."""
    budget: dict[str, float]
    """The one limit and its amount."""
    summary: list[EntrySummary]
    """The best mean first."""
    friedman: Friedman
    """The Friedman test's `ranks`, `statistic` and `p`."""
    pairs: list[Pair] = field(repr=False)
    """A Wilcoxon test for each two entries."""
    notes: list[str]
    """What the tests say, and anything that limits the comparison."""
    runs: list[Run] = field(repr=False)
    """Each run's `label`, `seed`, `figures`, `error` and validation `curve`."""
    study: Study = field(repr=False)
    """The shared `settings`, and the `entries` with their own."""

    @property
    def title(self) -> str:
        """The ranked metric, in words."""
        split, metric = self.figure.split("_")
        metric = "score" if self.maximize and metric == "loss" else metric
        return f"{'Test' if split == 'test' else 'Validation'} {metric}"

    @property
    def caption(self) -> str:
        """A sentence that names the metric and the budget."""
        [(limit, amount)] = self.budget.items()
        direction = "higher" if self.maximize else "lower"
        return f"{self.title} after {amount:,.12g} {limit} a run; {direction} is better."

    def figures(self) -> dict[str, Any]:
        """As JSON values."""
        runs = [run.model_dump() for run in self.runs]
        return asdict(self) | {"runs": runs, "study": self.study.model_dump()}


def summarize(study: Study, runs: list[Run], metric: str, out: str | None) -> Comparison:
    """`metric` is `accuracy` or `loss`. It is that of the test data if there is any."""
    figure = f"{'test' if 'test data' in study.settings else 'val'}_{metric}"
    maximize = metric == "accuracy" or study.settings["maximize"]
    scores: dict[str, dict[int, float | None]] = {}
    for run in runs:
        scores.setdefault(run.label, {})[run.seed] = run.figures.get(figure)
    friedman = statistics.friedman(scores, maximize)
    summary = [_summarize_entry(label, runs, figure, friedman) for label in scores]
    summary.sort(key=lambda row: (row.mean is None, (row.mean or 0) * (-1 if maximize else 1)))
    pairs = statistics.pairwise({row.label: scores[row.label] for row in summary}, maximize)
    budget = {name: study.settings[name] for name in LIMITS if study.settings.get(name)}
    notes = [*_verdicts(friedman, pairs), *_caveats(study, runs, summary, figure, *budget)]
    return Comparison(out, figure, maximize, budget, summary, friedman, pairs, notes, runs, study)


def _summarize_entry(label: str, runs: list[Run], figure: str, friedman: Friedman) -> EntrySummary:
    own = [run.figures for run in runs if run.label == label]
    values = {name: [it[name] for it in own if it.get(name) is not None] for name in _AVERAGED}
    means = {name: float(np.mean(each)) if each else None for name, each in values.items()}
    count, low, high = len(values[figure]), None, None
    if count > 1:
        ends = statistics.interval(values[figure])
        low, high = (ends.clip(0, 1) if figure.endswith("accuracy") else ends).tolist()
    rank = friedman.ranks.get(label)
    return EntrySummary(label, count, len(own) - count, means[figure], low, high, rank, means)


def _verdicts(friedman: Friedman, pairs: list[Pair]) -> list[str]:
    notes = []
    if friedman.p is not None:
        test = f"Friedman test on {friedman.seeds} seeds: p = {friedman.p:.2g}."
        if friedman.seeds < FRIEDMAN_SEEDS:
            notes.append(f"{test} That is too few seeds to rely on it.")
        elif friedman.p <= statistics.ALPHA:
            notes.append(f"{test} The entries do not all perform alike.")
        else:
            notes.append(f"{test} The ranks may differ by chance.")
    elif len(friedman.ranks) != 2 and pairs:
        notes.append("Too few seeds for a Friedman test: it takes two that every entry has.")
    blind = sum(pair.verdict == TOO_FEW for pair in pairs)
    if blind < len(pairs):
        clear = sum(pair.verdict not in (TOO_FEW, statistics.UNCLEAR) for pair in pairs)
        notes.append(f"{clear} of {len(pairs)} pairs differ at the 5% level (Wilcoxon, Holm).")
    if blind:
        notes.append(
            f"Too few seeds to tell {blind} of {len(pairs)} pairs apart (Wilcoxon, Holm): "
            f"it takes {statistics.seeds_needed(len(pairs))} seeds, even if one side always wins."
        )
    return notes


def _caveats(
    study: Study, runs: list[Run], summary: list[EntrySummary], figure: str, limit: str
) -> list[str]:
    def among(test: Callable[[Run], bool]) -> str:
        return ", ".join(dict.fromkeys(run.label for run in runs if run.figures and test(run)))

    notes = []
    if waiting := sum(len(entry.seeds) for entry in study.entries.values()) - len(runs):
        notes.append(f"{waiting} run(s) have not ended, and are left out.")
    if failed := sum(row.failed for row in summary):
        notes.append(f"{failed} run(s) failed. They rank last, and are left out of the means.")
    if len({frozenset(r.seed for r in runs if r.label == row.label) for row in summary}) > 1:
        notes.append("The entries have unequal seeds. Ranks and tests use those that they share.")
    if labels := among(lambda run: run.figures[limit] > OVERRUN * study.settings[limit]):
        notes.append(f"More than {OVERRUN - 1:.0%} over the budget: {labels}.")
    if labels := among(lambda run: run.figures["stopped_by"] != limit):
        notes.append(f"Stopped before the budget was spent: {labels}.")
    if len(machines := sorted({run.hardware for run in runs})) > 1:
        notes.append(f"Times come from different hardware: {'; '.join(machines)}.")
    if limit != "seconds" and any(run.lanes > 1 for run in runs):
        notes.append("Runs went side by side, so their times are rough. parallel=1 avoids that.")
    if figure.startswith("val"):
        notes.append("There is no test data. Validation chose each model, so it flatters them.")
    return notes
