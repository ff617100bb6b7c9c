"""Means, intervals, Friedman ranks and Holm-corrected pairwise tests over seeds."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

ALPHA = 0.05
ENUMERATED = 13
"""Up to this many seeds, a pairwise test tries every pattern of wins and losses."""
TOO_FEW = "too few seeds"
UNCLEAR = "no clear difference"

Scores = Mapping[str, Mapping[int, float | None]]
"""By label and seed. None is a failed run, which loses to any that finished."""


@dataclass(frozen=True)
class Estimate:
    """A mean and its 95% Student's t interval. The interval takes two values, the mean one."""

    mean: float | None
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Friedman:
    """Over the seeds that every entry has. The test takes three entries and two seeds."""

    seeds: int
    ranks: dict[str, float]
    """Mean ranks, 1 being the best."""
    statistic: float | None = None
    p: float | None = None


@dataclass(frozen=True)
class Pair:
    """A two-sided Wilcoxon signed-rank test over the seeds that both entries have."""

    first: str
    second: str
    seeds: int
    wins: int
    losses: int
    """Of the first."""
    p: float
    holm: float
    verdict: str


def estimate(values: Sequence[float], least: float = -math.inf, most: float = math.inf) -> Estimate:
    """The interval is cut to the range that the values can have."""
    from scipy import stats

    if len(values) < 2:
        return Estimate(values[0] if values else None, None, None)
    mean = float(np.mean(values))
    reach = float(stats.t.ppf(1 - ALPHA / 2, len(values) - 1) * stats.sem(values))
    return Estimate(mean, max(least, mean - reach), min(most, mean + reach))


def friedman(scores: Scores, maximize: bool) -> Friedman:
    from scipy import stats

    costs = _costs(list(scores.values()), maximize)
    entries, seeds = costs.shape
    if not seeds:
        return Friedman(0, {})
    places = stats.rankdata(costs, axis=0)
    ranks = dict(zip(scores, places.mean(1).tolist(), strict=True))
    if entries < 3 or seeds < 2:
        return Friedman(seeds, ranks)
    if (places == places[0]).all():  # the statistic would be 0 / 0
        return Friedman(seeds, ranks, 0.0, 1.0)
    test = stats.friedmanchisquare(*places)
    return Friedman(seeds, ranks, float(test.statistic), float(test.pvalue))


def pairwise(scores: Scores, maximize: bool) -> list[Pair]:
    """Every two entries that share a seed."""
    from scipy import stats

    leads = {}
    for first, second in itertools.combinations(scores, 2):
        ours, theirs = _costs([scores[first], scores[second]], maximize)
        if len(ours):
            lead = np.subtract(theirs, ours, out=np.zeros_like(ours), where=ours != theirs)
            leads[first, second] = np.sign(lead[lead != 0]) * stats.rankdata(abs(lead[lead != 0]))
    counts = [len(scores[first].keys() & scores[second].keys()) for first, second in leads]
    raw = [_wilcoxon(lead) for lead in leads.values()]
    floors = holm([2.0 ** (1 - count) for count in counts])  # had one side won on every seed
    pairs = []
    for ((first, second), lead), count, p, corrected, floor in zip(
        leads.items(), counts, raw, holm(raw), floors, strict=True
    ):
        verdict = "first is better" if lead.sum() > 0 else "second is better"
        verdict = TOO_FEW if floor > ALPHA else UNCLEAR if corrected > ALPHA else verdict
        wins, losses = int((lead > 0).sum()), int((lead < 0).sum())
        pairs.append(Pair(first, second, count, wins, losses, p, corrected, verdict))
    return pairs


def holm(values: Sequence[float]) -> list[float]:
    """Holm's step-down correction of p-values, in the order given."""
    order = np.argsort(values)
    scaled = np.asarray(values)[order] * np.arange(len(values), 0, -1)
    return np.maximum.accumulate(scaled).clip(max=1)[np.argsort(order)].tolist()


def seeds_needed(pairs: int) -> int:
    """The fewest seeds with which any of this many tests can show a difference."""
    return math.ceil(math.log2(2 * pairs / ALPHA))


def _wilcoxon(signed_ranks: np.ndarray) -> float:
    from scipy import stats

    if len(signed_ranks) < 2:
        return 1.0
    if len(signed_ranks) > ENUMERATED:
        return float(stats.wilcoxon(signed_ranks).pvalue)
    # The same exact test. With ties, `wilcoxon` would rank every pattern of signs anew.
    test = stats.permutation_test(
        (signed_ranks,), np.sum, permutation_type="samples", vectorized=True, n_resamples=np.inf
    )
    return float(test.pvalue)


def _costs(rows: Sequence[Mapping[int, float | None]], maximize: bool) -> np.ndarray:
    """`[entries, shared seeds]`, lower being better."""
    seeds = sorted(set.intersection(*map(set, rows)))
    values = np.array([[row[seed] for seed in seeds] for row in rows], dtype=float)
    return np.where(np.isnan(values), np.inf, -values if maximize else values)
