"""distopt, end to end through `fit`."""

import io
import statistics
from contextlib import redirect_stderr
from itertools import pairwise
from typing import Any

import distopt
from speed.harness import Figures
from speed.work import Work, whole

WARM_UP = 1
"""Generations that are not timed. The first also makes the agents and checks the evaluator."""
WARM_SECONDS = 0.5
FEWEST = 2
"""Timed generations."""


def fit(work: Work, **settings: Any) -> "distopt.Result":
    """Search the whole weight vector.

    It validates on one batch. A run validates often at first and rarely later, so a few seconds
    with a full validation set would not show the rate that lasts.
    """
    given = {
        "model": work.module(),
        "data": work.data,
        "val": tuple(whole(work.splits.val.head(work.batch))),
        "layers": "all",
        "population": work.population,
        "batch_size": work.batch,
        "device": work.device,
        "seed": work.seed,
    }
    return distopt.fit(**given | settings, out=False, progress=False)


def rate(work: Work, seconds: float, **settings: Any) -> Figures:
    """Candidates a second by the run's own history. With 0 seconds, of the fewest generations."""
    with redirect_stderr(io.StringIO()) as notices:
        result = fit(work, seconds=seconds + WARM_SECONDS, **settings) if seconds else None
        if result is None or result.generations < WARM_UP + FEWEST:
            result = fit(work, generations=WARM_UP + FEWEST, **settings)
    marks = [(line["evaluations"], line["seconds"]) for line in result.history[WARM_UP - 1 :]]
    early = sum(at < WARM_SECONDS for _, at in marks)
    marks = marks[min(early, len(marks) - 1 - FEWEST) :]
    rates = [(b[0] - a[0]) / (b[1] - a[1]) for a, b in pairwise(marks)]
    return {
        "rate": (marks[-1][0] - marks[0][0]) / (marks[-1][1] - marks[0][1]),
        "median_rate": statistics.median(rates),
        "generations": len(rates),
        "options": {"actors": result.actors},
        "note": " ".join(notices.getvalue().split()),
    }
