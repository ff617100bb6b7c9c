"""Accuracy against time for the peers' methods, and for plain Adam."""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import vector_to_parameters

from distopt.data import Source
from speed.harness import Figures, contender, isolated, keep_freed_memory, merge, table
from speed.tuned import methods
from speed.work import Work

POINTS = 24
"""Validations in a run. They are closer together early, where the curve is steep."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = list(methods(1))
    parser.add_argument("--methods", nargs="+", choices=names, default=names)
    parser.add_argument("--seconds", type=float, default=60.0, help="of training, for each seed")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--data", default="fashion-mnist", help="a name or a path")
    parser.add_argument(
        "--trial",
        type=json.loads,
        default={},
        help='other settings, such as \'{"batch": 32, "rate": 0.01}\'; judged on validation only',
    )


def main(args: argparse.Namespace) -> None:
    rows = []
    for name in args.methods:
        method = methods(args.seconds)[name].changed(**args.trial)
        label = f"{name} {json.dumps(args.trial)}" if args.trial else name
        if not (start := contender(method.reference)):
            print(f"{name} is not installed: skipped.")
            continue
        runs = []
        for seed in range(args.seeds):
            work = Work("cnn-small", args.data, method.population, method.batch, seed=seed)
            runs.append(
                isolated(learn, start, work, args.seconds, not args.trial, **method.options)
            )
            figures = {"settings": method._asdict(), "runs": runs}
            merge("peers", f"{args.data}/{args.seconds:g}", label, figures)
        errors = [run["error"].splitlines()[0] for run in runs if "error" in run]
        rows.append([label, *(errors[:1] or [_mean(runs, "val"), _mean(runs, "test")])])
    table(
        f"cnn-small on {args.data} after {args.seconds:g} s: mean and range of {args.seeds} seeds",
        ["method", "validation accuracy", "test accuracy"],
        rows,
    )


def learn(
    start: Callable[..., Any], work: Work, seconds: float, tested: bool, **options: Any
) -> Figures:
    """Train, and test the weights with the best validation accuracy.

    The clock stops for validation, and for the first two steps, which start actors and compile.
    """
    keep_freed_memory()
    torch.manual_seed(work.seed)
    judge, curve = work.scorer(), []
    spent, steps, best = 0.0, 0, -1.0
    with start(work, **options) as search:
        search.step()
        search.step()
        for point in range(1, POINTS + 1):
            due = seconds * (point / POINTS) ** 1.5
            if spent >= due:
                continue
            origin = time.perf_counter() - spent
            while spent < due:
                search.step()
                steps, spent = steps + 1, time.perf_counter() - origin
            weights = search.answer()
            loss, accuracy = _judge(judge, weights, work.splits.val)
            curve.append({"seconds": spent, "steps": steps, "loss": loss, "accuracy": accuracy})
            if accuracy > best:
                best, chosen = accuracy, weights
    test = _judge(judge, chosen, work.splits.test)[1] if tested and work.splits.test else None
    return {"seed": work.seed, "val_accuracy": best, "test_accuracy": test, "curve": curve}


def _judge(module: nn.Module, weights: Tensor, source: Source) -> tuple[float, float]:
    vector_to_parameters(weights, module.parameters())
    pairs = [(module(inputs), targets) for inputs, targets in source.chunks(250)]
    outputs, targets = (torch.cat(part) for part in zip(*pairs, strict=True))
    right = outputs.argmax(1) == targets
    return F.cross_entropy(outputs, targets).item(), right.double().mean().item()


def _mean(runs: list[Figures], split: str) -> str:
    values = [run[f"{split}_accuracy"] for run in runs]
    if None in values:
        return "not measured"
    return f"{statistics.mean(values):.2%} ({min(values):.2%} to {max(values):.2%})"
