"""Means, intervals, Friedman ranks and Holm-corrected pairwise tests over seeds."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

ALPHA = 0.05
EXACT_SEEDS = 13
"""Up to this many seeds, a pairwise test tries every pattern of wins and losses."""
TOO_FEW = "too few seeds"
UNCLEAR = "no clear difference"

Scores = Mapping[str, Mapping[int, float | None]]
"""By label and seed. None is a failed run, which loses to any that finished."""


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


def interval(values: Sequence[float]) -> np.ndarray:
    """The ends of the mean's 95% Student's t interval. It takes two values."""
    quantiles = stats.t.ppf([ALPHA / 2, 1 - ALPHA / 2], len(values) - 1)
    return np.mean(values) + quantiles * stats.sem(values)


def friedman(scores: Scores, maximize: bool) -> Friedman:
    losses = _losses(list(scores.values()), maximize)
    entries, seeds = losses.shape
    if not seeds:
        return Friedman(0, {})
    places = stats.rankdata(losses, axis=0)
    ranks = dict(zip(scores, places.mean(1).tolist(), strict=True))
    if entries < 3 or seeds < 2:
        return Friedman(seeds, ranks)
    if (places == places[0]).all():  # the statistic would be 0 / 0
        return Friedman(seeds, ranks, 0.0, 1.0)
    test = stats.friedmanchisquare(*places)
    return Friedman(seeds, ranks, float(test.statistic), float(test.pvalue))


def pairwise(scores: Scores, maximize: bool) -> list[Pair]:
    """Every two entries that share a seed."""
    tests = []
    for first, second in itertools.combinations(scores, 2):
        ours, theirs = _losses([scores[first], scores[second]], maximize)
        lead = theirs[ours != theirs] - ours[ours != theirs]
        if len(ours):
            tests.append((first, second, len(ours), np.sign(lead) * stats.rankdata(abs(lead))))
    raw = [_wilcoxon(ranks) for *_, ranks in tests]
    floors = holm([2.0 ** (1 - seeds) for _, _, seeds, _ in tests])  # had one side always won
    pairs = []
    for test, p, corrected, floor in zip(tests, raw, holm(raw), floors, strict=True):
        first, second, seeds, ranks = test
        verdict = "first is better" if ranks.sum() > 0 else "second is better"
        verdict = TOO_FEW if floor > ALPHA else UNCLEAR if corrected > ALPHA else verdict
        wins, losses = int((ranks > 0).sum()), int((ranks < 0).sum())
        pairs.append(Pair(first, second, seeds, wins, losses, p, corrected, verdict))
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
    if len(signed_ranks) < 2:
        return 1.0
    if len(signed_ranks) > EXACT_SEEDS:
        return float(stats.wilcoxon(signed_ranks).pvalue)
    # The same exact test. With ties, `wilcoxon` would rank every pattern of signs anew.
    test = stats.permutation_test(
        (signed_ranks,), np.sum, permutation_type="samples", vectorized=True, n_resamples=np.inf
    )
    return float(test.pvalue)


def _losses(rows: Sequence[Mapping[int, float | None]], maximize: bool) -> np.ndarray:
    """`[entries, shared seeds]`, lower being better."""
    seeds = sorted(set.intersection(*map(set, rows)))
    values = np.array([[row[seed] for seed in seeds] for row in rows], dtype=float)
    return np.where(np.isnan(values), np.inf, -values if maximize else values)
