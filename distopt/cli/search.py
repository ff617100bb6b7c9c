"""`distopt search`."""

from typing import Any

from distopt.cli.text import metric, metrics, table, watch
from distopt.cli.words import read_words
from distopt.tune import search as tuning

SHOWN = 5


def search(words: list[str]) -> tuple[Any, str]:
    found = tuning.search(**read_words(words))
    done = [trial for trial in found.trials if trial.loss is not None]
    # By distance from the best, which serves `maximize` too.
    done.sort(key=lambda trial: abs((trial.loss or 0) - found.best_loss))
    rows = [
        [
            trial.number,
            f"{trial.loss:.4g}",
            *(metric(name, trial.metrics.get(name)) for name in found.best_metrics),
            trial.describe(),
        ]
        for trial in done[:SHOWN]
    ]
    lines = [
        f"Stopped by {found.stopped_by} after {found.seconds:.1f} s: {found.evaluations:,} trials, "
        f"{found.failures:,} failed, {found.actors} actors. The best:",
        table([["trial", "loss", *found.best_metrics, "parameters"], *rows]),
    ]
    if found.test_metrics:
        lines.append(f"Test: {metrics(found.test_metrics)}")
    if found.out:
        lines.append(watch(found.out))
    if found.out and found.model:
        lines.append(f"Load it:   model = distopt.load({found.out!r})  # {found.model_name}")
    trials = [trial.plain() for trial in found.trials]
    return found.figures() | {"out": found.out, "trials": trials}, "\n".join(lines)
